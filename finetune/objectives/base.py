"""What an objective has to say, and how its loss is taken over one rank's share of a step."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import Group, MicroBatch, Share, target_count
from finetune.forward.base import Forward
from finetune.parallel.layout import Pass
from finetune.parallel.world import World

Figures = dict[str, float]
Score = Callable[[Share], list[tuple[int, float]]]  # all ranks' sequences, as identities with log-probabilities


class Objective(ABC):
    """A step's loss is the sum of `loss` over its micro-batches, divided once by the sum of `count` over its groups."""

    figure_names: tuple[str, ...] = ()  # that are logged beside the loss
    drops_out = True
    has_falling_loss = True  # so that a rise means that something is wrong

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.noted: dict[int, Tensor] = {}
        # Of the step that was last shared, and alike on all ranks.
        self.step_figures: Figures = {}
        self.completions: Sequence[Mapping[str, Any]] = ()

    def share(self, loader: BatchLoader, index: int) -> Share:
        """This rank's part of a training step."""
        return loader.share([index])

    def begin(self, loader: BatchLoader, steps: range, score: Score) -> None:  # noqa: B027
        """Before a step or an evaluation, for a loss that depends on all of it."""

    def prepare(self, share: Share) -> None:  # noqa: B027
        """Before these groups' losses are taken. All ranks call this, also those of a stage without the head."""

    @abstractmethod
    def count(self, group: Group) -> int: ...

    @abstractmethod
    def loss(self, forward: Forward, batch: MicroBatch) -> Tensor:
        """A sum and never a mean, or the result would depend on how the step is cut."""

    def note(self, batch: MicroBatch, figures: Sequence[Tensor]) -> None:
        """For each of `figure_names`, values whose mean over the step is logged. NaN does not count."""
        values = torch.stack(list(figures)).detach()
        self.noted[id(batch)] = torch.stack([values.nansum(1), (~values.isnan()).sum(1)])

    def derived(self, figures: Figures) -> Figures:
        """With those that follow from the means."""
        return figures

    def own_sums(self, device: torch.device) -> Tensor:
        """This rank's sums and counts, of the step that was last divided."""
        return sum(self.noted.values(), torch.zeros(2, len(self.figure_names), device=device))

    def figures(self, own_sums: Tensor, world: World) -> Callable[[], Figures]:
        """All ranks call this. The result waits for the device."""
        if not self.figure_names:
            return dict
        of_all = world.stack(own_sums)[world.data_ranks].sum(0)

        def read() -> Figures:
            named = zip(self.figure_names, *of_all.tolist(), strict=True)
            return self.derived({name: total / count for name, total, count in named if count})

        return read


def load_objective(settings: Settings) -> Objective:
    """The module that `--objective` names defines one."""
    module = importlib.import_module(f"finetune.objectives.{settings.objective}")
    [own] = (
        each
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__ and issubclass(each, Objective)
    )
    return own(settings)


@dataclass(frozen=True)
class DividedStep:
    """This rank's micro-batches, and the counts of all ranks."""

    micro_batches: Sequence[MicroBatch]  # equally many on every rank
    tokens: int
    target_tokens: int
    count: int  # that the loss is divided by


def divide_step(share: Share, objective: Objective, forward: Forward, wanted: int, world: World) -> DividedStep:
    objective.noted.clear()
    objective.prepare(share)
    counts = (sum(map(count, share.groups)) + share.skipped_targets for count in (target_count, objective.count))
    batches, totals = cut_alike(share, forward, wanted, world, share.tokens, *counts)
    # A gradient of zero still is one: the optimizer's momentum goes on.
    return DividedStep(batches or [forward.filler(False, world.device)] * bool(totals[-1]), *totals)


def cut_alike(
    share: Share, forward: Forward, wanted: int, world: World, *counts: int
) -> tuple[list[MicroBatch], list[int]]:
    """Equally many micro-batches on every rank, and the counts summed over the ranks.

    Text comes first and then images, so that all ranks run the same modules at the same time.
    """
    cut = share.cut(forward.token_budget * forward.ranks, wanted, forward.least_saving)
    own = [forward.micro_batch(segments, world.device) for segments in cut]
    kinds = [[batch for batch in own if bool(batch.media) == has_media] for has_media in (False, True)]
    texts, images, *of_ranks = zip(*world.gather_over_data((*map(len, kinds), *counts)), strict=True)
    for has_media, kind, sizes in zip((False, True), kinds, (texts, images), strict=True):
        kind += [forward.filler(has_media, world.device) for _ in range(max(sizes) - len(kind))]
    return kinds[0] + kinds[1], list(map(sum, of_ranks))


def passes_of(batches: Sequence[MicroBatch], objective: Objective, forward: Forward) -> list[Pass]:
    def loss(batch: MicroBatch) -> Tensor:
        return objective.loss(forward, batch) if batch.weight else forward.summed_log_probs(batch) * 0

    return [Pass(sum(each.lengths), partial(loss, each), partial(forward.hidden_states, each)) for each in batches]
