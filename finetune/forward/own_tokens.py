"""The tokens of a micro-batch that this rank computes, and the way from their results to those of all tokens."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.micro_batches import MicroBatch, positions_in, sent
from finetune.data.samples import Integers
from finetune.data.stretches import Stretch, stretches_of
from finetune.forward.attention import SampleLayout
from finetune.forward.lora import Masks
from finetune.parallel.context import ContextGroup


class OwnTokens:
    """All of them, in one stretch or in several."""

    def __init__(self, batch: MicroBatch, most: int | None, rank: int = 0, ranks: int = 1) -> None:
        self.batch, self._rank = batch, rank
        self._stretches = stretches_of(batch.lengths, batch.keys, ranks, most)
        self.sizes = [len(stretch.places) // ranks for stretch in self._stretches]

    def layouts(self, flash: bool, masks: Masks) -> list[SampleLayout]:
        """One for each stretch."""
        return [SampleLayout(self.batch, flash, masks, stretch.hands[self._rank]) for stretch in self._stretches]

    def of_tokens(self, values: Tensor) -> Tensor:
        """From a value for each of the micro-batch's tokens, those of this rank's."""
        return values

    def of_targets(self, rows: Tensor) -> Tensor:
        return rows

    def to_all_targets(self, own_rows: Tensor) -> Tensor:
        return own_rows

    def summed(self, own_sum: Tensor) -> Tensor:
        return own_sum


class SplitTokens(OwnTokens):
    """With context parallelism. Every rank ends up with all results, and passes gradients to its own alone.

    `batch` has this rank's tokens and targets, and says of the samples what the whole one does.
    """

    def __init__(self, whole: MicroBatch, most: int | None, group: ContextGroup) -> None:
        super().__init__(whole, most, group.rank, group.size)
        self._group, self._device, self._target_count = group, whole.input_ids.device, len(whole.targets)
        places = positions_in(tuple(span for each in self._stretches for span in each.hands[group.rank].places))
        self._places, self._padding = self._sent(places), len(places) * group.size - sum(whole.lengths)
        predicting = whole.host_target_positions.numpy()
        own = np.flatnonzero(np.isin(predicting, places))
        # A rank without targets still runs the head, on a row that counts for nothing.
        self._counts, self._targets = bool(len(own)), self._sent(own if len(own) else np.zeros(1, np.int64))
        positions = np.searchsorted(places, predicting[own]) if len(own) else np.zeros(1, np.int64)
        self.batch = replace(
            whole,
            input_ids=self.of_tokens(whole.input_ids),
            host_ids=functional.pad(whole.host_ids, (0, self._padding))[:, places],
            position_ids=self.of_tokens(whole.position_ids),
            target_positions=self._sent(positions),
            host_target_positions=torch.from_numpy(positions),
            targets=self.of_targets(whole.targets),
        )

    def _sent(self, indices: Integers) -> Tensor:
        return sent(torch.from_numpy(indices), self._device)

    def layouts(self, flash: bool, masks: Masks) -> list[SampleLayout]:
        layouts = super().layouts(flash, masks)
        for layout, stretch in zip(layouts, self._stretches, strict=True):
            layout.of_all_ranks = partial(self._group.gather, places=self._sent(_places_by_rank(stretch)))
        return layouts

    def of_tokens(self, values: Tensor) -> Tensor:
        return functional.pad(values, (0, self._padding)).index_select(-1, self._places)

    def of_targets(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._targets)

    def to_all_targets(self, own_rows: Tensor) -> Tensor:
        zeros = own_rows.new_zeros(self._target_count, *own_rows.shape[1:])
        return self.summed(zeros.index_copy_(0, self._targets, own_rows))

    def summed(self, own_sum: Tensor) -> Tensor:
        return self._group.sum(own_sum if self._counts else own_sum * 0)


def _places_by_rank(stretch: Stretch) -> Integers:
    return positions_in(tuple(span for hand in stretch.hands for span in hand.places)) - stretch.places.start
