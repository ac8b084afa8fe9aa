"""Sequences' log-probabilities, with the work spread over the ranks as in training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from finetune.data.micro_batches import MicroBatch, Share
from finetune.forward.base import Forward
from finetune.objectives.base import cut_alike
from finetune.parallel.layout import Pass, Runner
from finetune.parallel.world import World


def summed_by_sequence(forward: Forward, batch: MicroBatch) -> Tensor:
    of_targets = forward.log_probs(batch)[: sum(batch.target_counts)]
    return torch.stack([own.sum() for own in of_targets.split(batch.target_counts)])


@dataclass(frozen=True)
class SequenceScorer:
    """A share is cut as training cuts it. So a model that has not changed gives the same bits then, also in bf16."""

    forward: Forward
    runner: Runner
    world: World

    def __call__(self, share: Share) -> list[tuple[int, float]]:
        """The identities and log-probabilities of all ranks' sequences."""
        forward, identities, sums = self.forward, list[int](), list[Tensor]()

        def note(batch: MicroBatch) -> Tensor:
            own = summed_by_sequence(forward, batch)
            if batch.weight:
                identities.extend(batch.identities)
                sums.append(own)
            return own.sum()

        forward.model.eval()
        with torch.no_grad(), forward.active():
            batches = cut_alike(share, forward, self.runner.passes_wanted, self.world)[0]
            passes = [
                Pass(sum(each.lengths), partial(note, each), partial(forward.hidden_states, each)) for each in batches
            ]
            self.runner.evaluate(passes)
        own = list(zip(identities, torch.cat(sums).tolist() if sums else [], strict=True))
        return [each for of_rank in self.world.gather_over_data(own) for each in of_rank]


@torch.no_grad()
def by_target(
    of_batch: Callable[[MicroBatch], Tensor], forward: Forward, world: World, share: Share
) -> dict[int, Tensor]:
    """By the identity of each of this rank's sequences, its targets' rows of what `of_batch` gives."""
    found: dict[int, Tensor] = {}
    forward.model.eval()
    with forward.active():
        for batch in cut_alike(share, forward, 1, world)[0]:
            rows = of_batch(batch)[: sum(batch.target_counts)]
            if batch.weight:
                found.update(zip(batch.identities, rows.split(batch.target_counts), strict=True))
    return found
