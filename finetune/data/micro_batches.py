"""Cutting a step's batches into what goes through the model at once: samples end to end, without padding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from finetune.data.encoding.vision import Media
from finetune.data.loader import Batch
from finetune.data.prefixes import Branch, branches_of, cut_along_prefixes
from finetune.data.samples import NO_LOSS
from finetune.data.store import Integers


class Segment(NamedTuple):
    """Tokens that attend to each other, and what each must predict."""

    input_ids: torch.Tensor
    shift_labels: torch.Tensor
    media: Media | None = None


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor  # [1, tokens]
    lengths: tuple[int, ...]  # of each sample's own tokens
    key_lengths: tuple[int, ...]  # with the prefix that it takes from an earlier sample
    key_positions: torch.Tensor | None  # where those tokens lie, sample after sample; None if nothing is shared
    target_positions: torch.Tensor  # those that predict a target, in the segments' order; a shared one may repeat
    needed_positions: torch.Tensor  # each of those once
    targets: torch.Tensor
    weight: float
    media: Media

    @classmethod
    def of(
        cls, segments: Sequence[Segment], device: torch.device, weight: float = 1.0, least_saving: float = math.inf
    ) -> Self:
        branches = branches_in(segments, least_saving)
        places: dict[int, torch.Tensor] = {}
        path, end = torch.empty(0, dtype=torch.long), 0
        for sample, shared, length in branches:
            places[sample] = path = torch.cat([path[:shared], torch.arange(end, end + length - shared)])
            end += length - shared
        own = [branch for branch in branches if branch.length > branch.shared]
        keys = torch.cat([places[branch.sample] for branch in own])
        labels = torch.cat([segment.shift_labels for segment in segments])
        predicting = torch.cat([places[sample] for sample in range(len(segments))])[labels != NO_LOSS]
        return cls(
            input_ids=sent(torch.cat([segments[sample].input_ids[shared:] for sample, shared, _ in own])[None], device),
            position_ids=sent(torch.cat([torch.arange(shared, length) for _, shared, length in own])[None], device),
            lengths=tuple(branch.length - branch.shared for branch in own),
            key_lengths=tuple(branch.length for branch in own),
            key_positions=sent(keys, device) if len(keys) > end else None,
            target_positions=sent(predicting, device),
            needed_positions=sent(predicting.unique(), device),
            targets=sent(labels[labels != NO_LOSS], device),
            weight=weight,
            media={key: sent(value, device) for segment in segments for key, value in (segment.media or {}).items()},
        )

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """Work that counts for nothing, with which an idle rank still joins every collective."""
        token = torch.zeros(1, dtype=torch.long)
        return cls.of([Segment(token, token)], device, weight=0.0)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy queues up behind the GPU's work while the host goes on."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def branches_in(segments: Sequence[Segment], least_saving: float) -> list[Branch]:
    branches = branches_of(_tokens(segments))
    if sum(branch.shared for branch in branches) > least_saving * sum(branch.length for branch in branches):
        return branches
    return [Branch(number, 0, len(segment.input_ids)) for number, segment in enumerate(segments)]


def _tokens(segments: Sequence[Segment]) -> list[Integers]:
    return [segment.input_ids.numpy() for segment in segments]


def computed_tokens(group: Sequence[Segment], least_saving: float) -> int:
    """How many go through the model, if these are one micro-batch."""
    return sum(branch.length - branch.shared for branch in branches_in(group, least_saving))


def segments_of(batches: Iterable[Batch]) -> Iterator[Segment]:
    """The samples in these batches, each ending at its last position that has a target."""
    for batch in batches:
        real = batch["attention_mask"].bool()
        starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0]
        pieces = (batch[key][real].tensor_split(starts) for key in ("input_ids", "shift_labels"))
        # A vision model has one sample in a row.
        for input_ids, labels, media in zip(*pieces, batch.get("media") or itertools.repeat(None), strict=False):
            targets = (labels != NO_LOSS).nonzero()
            if len(targets):
                end = len(labels) if media else int(targets[-1]) + 1  # a mask among the media has every token
                yield Segment(input_ids[:end], labels[:end], media)


def cut_by_budget(
    segments: Iterable[Segment], budget: int, wanted: int = 1, least_saving: float = math.inf
) -> list[list[Segment]]:
    """Groups of about equal size and at most `budget` tokens; at least `wanted`, if there are segments enough.

    A longer segment goes alone. Segments that start alike go together, if that saves enough.
    """
    segments = list(segments)
    even = _cut_evenly(segments, budget, wanted)
    if len(even) < 2 or least_saving == math.inf:
        return even
    alike = [[segments[index] for index in run] for run in cut_along_prefixes(_tokens(segments), budget, wanted)]
    of_even, of_alike = (sum(computed_tokens(group, least_saving) for group in cut) for cut in (even, alike))
    return alike if of_alike < of_even * (1 - least_saving) else even


def _cut_evenly(segments: Sequence[Segment], budget: int, wanted: int) -> list[list[Segment]]:
    by_length = sorted(segments, key=lambda segment: -len(segment.input_ids))
    fewest = math.ceil(sum(min(len(segment.input_ids), budget) for segment in by_length) / budget)
    fewest = max(fewest, min(wanted, len(by_length)))
    groups: list[list[Segment]] = [[] for _ in range(fewest)]
    sizes = [0] * fewest
    for segment in by_length:
        smallest = sizes.index(min(sizes))
        if sizes[smallest] and sizes[smallest] + len(segment.input_ids) > budget:
            smallest = len(groups)
            groups.append([])
            sizes.append(0)
        groups[smallest].append(segment)
        sizes[smallest] += len(segment.input_ids)
    return groups
