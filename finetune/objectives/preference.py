"""What the objectives over judged answers share. Each of them is a formula over whole answers' log-probabilities."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import Group, MicroBatch, Share, sent
from finetune.forward.base import Forward
from finetune.objectives.base import Objective
from finetune.objectives.scoring import summed_by_sequence


class Answers(NamedTuple):
    """An entry for each."""

    log_probs: Tensor  # summed over the targets
    lengths: Tensor
    ratios: Tensor  # the log-probability less the reference's, if there is one
    is_rejected: Tensor

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.lengths


class Preference(Objective):
    figure_names: tuple[str, ...] = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
    usual_beta = 0.1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.beta = settings.beta or self.usual_beta
        self.drops_out = not settings.compares_reference
        self.reference: Mapping[int, float] = {}  # by a sequence's identity

    def sequences(self, loader: BatchLoader, steps: range) -> Iterator[Share]:
        """All that the loss of these steps scores."""
        return loader.shares(steps)

    @abstractmethod
    def of_rows(self, answers: Answers) -> tuple[Tensor, list[Tensor]]:
        """Each row's loss, and its figures."""

    def count(self, group: Group) -> int:
        return 1

    def loss(self, forward: Forward, batch: MicroBatch) -> Tensor:
        losses, figures = self.of_rows(self.answers(summed_by_sequence(forward, batch), batch))
        self.note(batch, figures)
        return losses.sum()

    def answers(self, log_probs: Tensor, batch: MicroBatch) -> Answers:
        of_reference = [self.reference[each] if self.settings.compares_reference else 0.0 for each in batch.identities]
        known = torch.tensor([batch.target_counts, of_reference, batch.are_rejected], dtype=torch.float32)
        lengths, reference, is_rejected = sent(known, log_probs.device)
        return Answers(log_probs, lengths, log_probs - reference, is_rejected.bool())


class OfPairs(Preference):
    @abstractmethod
    def of_pairs(self, chosen: Answers, rejected: Answers) -> Tensor:
        """Each pair's loss."""

    def of_rows(self, answers: Answers) -> tuple[Tensor, list[Tensor]]:
        chosen, rejected = (Answers(*(each[side::2] for each in answers)) for side in (0, 1))
        rewards = self.beta * (answers.ratios if self.settings.compares_reference else answers.mean_log_probs)
        margins = rewards[::2] - rewards[1::2]
        return self.of_pairs(chosen, rejected), [is_positive(margins), margins, rewards[::2], rewards[1::2]]


def is_positive(values: Tensor) -> Tensor:
    """Zero counts half, so that a model that is still its reference is right by chance."""
    return (values.sign() + 1) / 2
