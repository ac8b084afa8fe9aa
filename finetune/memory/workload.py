"""What one process is given to compute, judged from a few of an epoch's steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from finetune.data.loader import BatchLoader, completion_segment
from finetune.data.micro_batches import Group, Segment, Share, branches_in, target_count
from finetune.data.samples import Samples
from finetune.data.schedule import Schedule
from finetune.forward.tiled_attention import LONGEST_KEPT

_STEPS_LOOKED_AT = 24


class Load(NamedTuple):
    """One micro-batch."""

    tokens: int
    keys: int  # with each shared token counted for every sample that has it
    targets: int
    kept_pairs: int  # of a query and a key that it sees, in the samples whose probabilities are kept
    longest: int
    passes: int  # in its step
    samples: int = 1

    def part(self, tokens: int) -> Self:
        """Some of its tokens, with all of its keys. The targets may all be among them."""
        pairs = self.kept_pairs * tokens // self.tokens
        return self._replace(tokens=tokens, targets=min(self.targets, tokens), kept_pairs=pairs)

    @classmethod
    def of(cls, segments: list[Segment], least_saving: float, passes: int) -> Self:
        branches = branches_in(segments, least_saving)
        return cls(
            tokens=sum(length - shared for _, shared, length in branches),
            keys=sum(length for _, shared, length in branches if length > shared),
            targets=target_count(segments),
            kept_pairs=sum((length**2 - shared**2) // 2 for _, shared, length in branches if length <= LONGEST_KEPT),
            longest=max(length for *_, length in branches),
            passes=passes,
            samples=len(branches),
        )

    @classmethod
    def heaviest(cls, tokens: int, like: Sequence[Self]) -> Self:
        """One of this size that has, for each token, as much of everything as any of the others."""

        def scaled(name: str) -> int:
            return int(max(getattr(load, name) * tokens // load.tokens for load in like))

        longest, passes = max(load.longest for load in like), max(2, *(load.passes for load in like))
        targets = max(scaled("targets"), tokens)
        return cls(tokens, scaled("keys"), targets, scaled("kept_pairs"), longest, passes, scaled("samples"))


class RolloutShape(NamedTuple):
    generations: int
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    samples: Samples
    schedule: Schedule
    data_ranks: int
    passes_wanted: int
    pixel_values: int = 0  # of the sample with the most
    rollouts: RolloutShape | None = None
    _cuts: dict[tuple[int, float], list[list[Load]]] = field(default_factory=dict)

    @cached_property
    def _steps(self) -> list[int]:
        """Evenly spaced ones, then those with the most tokens and with the longest sample."""
        rows, size, count = self.schedule.epoch(0), self.schedule.batching.rows_per_step, self.schedule.steps_per_epoch
        lengths, firsts = rows.stops - rows.starts, rows.edges[:-1:size]
        spaced = np.linspace(0, count - 1, min(count, _STEPS_LOOKED_AT)).round().astype(int).tolist()
        return [
            *spaced,
            int(np.add.reduceat(lengths, firsts).argmax()),
            int(np.maximum.reduceat(lengths, firsts).argmax()),
        ]

    @cached_property
    def _groups(self) -> list[list[Group]]:
        """The first rank's, which is dealt each step's longest row."""
        loader = BatchLoader(self.samples, self.schedule, 1, 0, 0, self.data_ranks)
        read = {index: loader.share([index]).groups for index in set(self._steps)}
        return [list(map(self._as_computed, read[index])) for index in self._steps]

    def _as_computed(self, group: Group) -> Group:
        """A prompt gets completions that all differ, and all reach the limit."""
        if self.rollouts is None:
            return group
        [segment], (generations, length) = group, self.rollouts
        prompt = segment.input_ids.tolist()
        return tuple(completion_segment(segment.sample, prompt, [place] * length, 0) for place in range(generations))

    @property
    def longest_rollout(self) -> int:
        return int(self.samples.lengths.max()) - 1 + self.rollouts.new_tokens if self.rollouts else 0

    @property
    def rollouts_of_a_rank(self) -> int:
        rows = min(self.schedule.batching.rows_per_step, len(self.samples))
        return -(-rows // self.data_ranks) * self.rollouts.generations if self.rollouts else 0

    def loads(self, budget: int, least_saving: float) -> list[Load]:
        """The largest in each respect, of all and of the steps with several passes, which also hold gradients."""
        loads = [load for step in self._cut(budget, least_saving) for load in step] or [Load(1, 1, 1, 0, 1, 1)]
        kinds = filter(None, (loads, [load for load in loads if load.passes > 1]))
        return sorted({max(kind, key=attrgetter(name, "tokens")) for kind in kinds for name in Load._fields})

    def shared_part(self, budget: int, least_saving: float) -> float:
        """Of the tokens that would go through the model, those that need not."""
        computed = sum(load.tokens for step in self._cut(budget, least_saving)[:-2] for load in step)
        whole = sum(len(segment.input_ids) for step in self._groups[:-2] for group in step for segment in group)
        return 1 - computed / whole if whole else 0.0

    def _cut(self, budget: int, least_saving: float) -> list[list[Load]]:
        if (budget, least_saving) not in self._cuts:
            shares = (Share(step, 0, may_part_groups=self.rollouts is not None) for step in self._groups)
            cuts = (share.cut(budget, self.passes_wanted, least_saving) for share in shares)
            self._cuts[budget, least_saving] = [[Load.of(each, least_saving, len(cut)) for each in cut] for cut in cuts]
        return self._cuts[budget, least_saving]
