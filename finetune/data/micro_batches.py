"""Cutting a step's batches into what goes through the model at once: samples end to end, without padding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from finetune.data.encoding.vision import Media
from finetune.data.loader import Batch
from finetune.data.samples import NO_LOSS


class Segment(NamedTuple):
    """Tokens that attend to each other, and what each must predict."""

    input_ids: torch.Tensor
    shift_labels: torch.Tensor
    media: Media | None = None


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor  # [1, tokens]
    lengths: tuple[int, ...]
    target_positions: torch.Tensor  # the positions that predict a target
    targets: torch.Tensor
    weight: float
    media: Media

    @classmethod
    def of(cls, segments: Sequence[Segment], device: torch.device, weight: float = 1.0) -> Self:
        lengths = tuple(len(segment.input_ids) for segment in segments)
        labels = torch.cat([segment.shift_labels for segment in segments])
        target_positions = (labels != NO_LOSS).nonzero()[:, 0]
        return cls(
            input_ids=torch.cat([segment.input_ids for segment in segments])[None].to(device),
            position_ids=torch.cat([torch.arange(length) for length in lengths])[None].to(device),
            lengths=lengths,
            target_positions=target_positions.to(device),
            targets=labels[target_positions].to(device),
            weight=weight,
            media={key: value.to(device) for segment in segments for key, value in (segment.media or {}).items()},
        )

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """Work that counts for nothing, with which an idle rank still joins every collective."""
        token = torch.zeros(1, dtype=torch.long)
        return cls.of([Segment(token, token)], device, weight=0.0)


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


def cut_by_budget(segments: Iterable[Segment], budget: int, wanted: int = 1) -> list[list[Segment]]:
    """Groups of about equal size and at most `budget` tokens; at least `wanted`, if there are segments enough.

    A longer segment goes alone.
    """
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
