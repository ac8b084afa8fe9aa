"""One rank's part of each step: as groups for training, and as padded batches for users to iterate over."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from finetune.config.data_settings import Recipe
from finetune.data.custom import CustomDataset
from finetune.data.images import COLLATED
from finetune.data.micro_batches import Group, Segment, Share
from finetune.data.reading.rows import RowProblem
from finetune.data.samples import NO_LOSS, Integers, Samples
from finetune.data.schedule import Row, Schedule, Span, deal, row_tokens
from finetune.data.tokenizing.vision import Media, Vision
from finetune.errors import InputError

Batch = dict[str, Any]

_STEPS_AT_ONCE = 16  # so that an evaluation has full micro-batches, however small its batch size is


class BatchLoader:
    """Iterates over one epoch's batches, of which every rank has equally many.

    A batch holds `input_ids`, `labels` and `attention_mask` as transformers means them. `position_ids` is 0 where a
    sample starts. `shift_labels` is the token that each position must predict, which keeps the target that follows a
    cut in a concat stream. A rank without rows gets one row of padding. For a vision model, `media` lists each row's
    image tensors. With pairs, these keys hold the chosen side, and the same with `rejected_` in front the other.
    """

    def __init__(
        self,
        dataset: Samples,
        schedule: Schedule,
        batch_size: int,
        pad_token_id: int,
        rank: int = 0,
        ranks: int = 1,
        load_media: Callable[[Samples, int], Media] | None = None,
    ) -> None:
        self.dataset = dataset
        self.schedule = schedule
        self.batch_size = batch_size
        self._pad_token_id = pad_token_id
        self._rank = rank
        self._ranks = ranks
        self._load_media = load_media
        self._epoch = 0

    def __len__(self) -> int:
        rows_per_step = self.schedule.batching.rows_per_step
        full_steps, rest = divmod(self.schedule.rows_per_epoch, rows_per_step)
        return full_steps * self._batches_for(rows_per_step) + self._batches_for(rest)

    def __iter__(self) -> Iterator[Batch]:
        steps = self.schedule.steps_per_epoch
        for index in range(self._epoch * steps, (self._epoch + 1) * steps):
            yield from self.step_batches(index)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, from 0, that iterating yields."""
        self._epoch = epoch

    def share(self, steps: Iterable[int]) -> Share:
        """This rank's part of these steps, counted from 0."""
        spans = [span for index in steps for row in self._rows(index)[0] for span in row]
        groups = [segments for span in spans if (segments := segments_of(self.dataset, span, self.media(span.sample)))]
        others = sum(self.dataset.cell("other_length", span.sample) for span in spans if self.dataset.has_pairs)
        return Share(groups, row_tokens(spans) + others)

    def shares(self, steps: range) -> Iterator[Share]:
        """A few steps at a time."""
        return map(self.share, in_runs(steps))

    def mismatched(self, steps: range) -> Iterator[Share]:
        """This rank's part of each prompt with the answer before it in these steps, and the first with the last."""
        order = [span.sample for index in steps for row in self.schedule.step(index) for span in row]
        order = sorted(order) if self.schedule.batching.seed is None else order  # however an evaluation is packed
        pairs, runs = list(zip(order, order[-1:] + order, strict=False)), in_runs(steps)
        own, longest = pairs[self._rank :: self._ranks], self.schedule.batching.context_length
        for number in range(len(runs)):  # equally many on every rank
            yield Share([(_mismatched(self.dataset, *pair, longest),) for pair in own[number :: len(runs)]], 0)

    def step_batches(self, index: int) -> list[Batch]:
        rows, capacity = self._rows(index)
        return [self._collate(rows[first : first + self.batch_size]) for first in range(0, capacity, self.batch_size)]

    def _rows(self, index: int) -> tuple[list[Row], int]:
        """This rank's, and how many its batches have room for."""
        rows = self.schedule.step(index)
        capacity = self._batches_for(len(rows)) * self.batch_size
        return deal(rows, self._ranks, capacity)[self._rank], capacity

    def media(self, sample: int) -> Media:
        return self._load_media(self.dataset, sample) if self._load_media else {}

    def _batches_for(self, rows: int) -> int:
        return math.ceil(rows / (self.batch_size * self._ranks))

    def _collate(self, rows: list[Row]) -> Batch:
        batch = self._collate_side(rows, "")
        if self.dataset.has_pairs:
            batch |= {f"rejected_{key}": values for key, values in self._collate_side(rows, "rival_").items()}
        return batch

    def _collate_side(self, rows: list[Row], side: str) -> Batch:
        batching = self.schedule.batching
        width = max(map(row_tokens, rows), default=1) if batching.style == "padding" else batching.context_length
        padding = {
            "input_ids": self._pad_token_id,
            "labels": NO_LOSS,
            "attention_mask": 0,
            "position_ids": 0,
            "shift_labels": NO_LOSS,
        }
        batch = {key: np.full((max(len(rows), 1), width), value, dtype=np.int64) for key, value in padding.items()}
        for number, row in enumerate(rows):
            column = 0
            for sample, start, stop in row:
                tokens, labels = self.dataset.tokens_and_labels(sample, side)
                stop = min(stop, len(tokens))
                place = (number, slice(column, column + stop - start))
                batch["input_ids"][place] = tokens[start:stop]
                batch["labels"][place] = labels[start:stop]
                batch["attention_mask"][place] = 1
                batch["position_ids"][place] = np.arange(stop - start)
                batch["shift_labels"][place] = np.append(labels, NO_LOSS)[start + 1 : stop + 1]
                column += stop - start
        tensors: Batch = {key: torch.from_numpy(values) for key, values in batch.items()}
        return tensors | ({"media": [self.media(row[0].sample) for row in rows]} if self._load_media else {})


def in_runs(steps: range) -> list[range]:
    return [steps[first : first + _STEPS_AT_ONCE] for first in range(0, len(steps), _STEPS_AT_ONCE)]


def segments_of(samples: Samples, span: Span, media: Media) -> Group:
    """Each of the span's sequences up to its last position that has a target, or nothing if it has none."""
    segments, is_rejected = [], bool(samples.cell("is_rejected", span.sample))
    for side, (tokens, labels) in enumerate(samples.sequences(span.sample)):
        shifted = np.append(labels, NO_LOSS)[span.start + 1 : span.stop + 1]
        if len(predicting := np.flatnonzero(shifted != NO_LOSS)):
            end = len(shifted) if media else int(predicting[-1]) + 1  # a mask among the media has every token
            own = _segment(tokens[span.start :][:end], shifted[:end], span.sample)
            segments.append(own._replace(media=media, is_rejected=is_rejected or bool(side)))
    return tuple(segments)


def _mismatched(samples: Samples, asking: int, answering: int, longest: int) -> Segment:
    """An answer that does not fit loses its end."""
    prompt, start = samples.judged_answers(asking)[0], samples.cell("targets", answering)[0]
    answer, labels = (each[start:][: longest - len(prompt)] for each in samples.tokens_and_labels(answering))
    return _segment(np.append(prompt, answer)[:-1], np.append(np.full(len(prompt) - 1, NO_LOSS), labels), asking)


def completion_segment(sample: int, prompt: list[int], completion: list[int], identity: int) -> Segment:
    labels = [NO_LOSS] * (len(prompt) - 1) + completion
    return Segment(torch.tensor(prompt + completion[:-1]), torch.tensor(labels), None, sample, identity)


def _segment(tokens: Integers, shifted: Integers, sample: int) -> Segment:
    identity = xxhash.xxh3_64_intdigest(tokens.tobytes() + shifted.tobytes())
    return Segment(torch.from_numpy(tokens), torch.from_numpy(shifted), None, sample, identity)


@dataclass
class MediaLoader:
    vision: Vision
    custom_recipe: Recipe

    def __call__(self, samples: Samples, index: int) -> Media:
        tokens, entries = samples.cell("tokens", index).tolist(), samples.cell("media", index)
        try:
            if entries and entries[0].startswith(COLLATED):
                return self._custom.media(entries[0], tokens)
            return self.vision.media(tokens, entries)
        except RowProblem as problem:
            raise InputError(f"{samples.where(index)}: {problem.cause}. {problem.remedy}") from problem

    @cached_property
    def _custom(self) -> CustomDataset:
        return CustomDataset(self.custom_recipe, self.vision.processor, sees_images=True)
