"""Keeping a flat batch's samples apart outside attention: in convolutions, recurrences and the rotary embedding."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.data.micro_batches import Spans, positions_in, sent, size_of

FULLEST_PADDING = 0.2  # of a sample's row


def mixers_of(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Short convolutions, linear attention and state-space blocks. They all have a convolution along the tokens."""
    children = (child for layer in layers for child in layer.children())
    return [child for child in children if any(isinstance(each, nn.Conv1d) for each in child.children())]


class PaddedSamples(NamedTuple):
    """Each sample as a row of its own, with its shared prefix. Padding goes at the end, where no token sees it."""

    batches: list[Tensor]  # [samples, tokens] of places in the flat batch, for samples of like length
    places: Tensor  # of each flat token, in all of those end to end

    @classmethod
    def of(cls, lengths: Sequence[int], keys: Sequence[Spans], device: torch.device) -> Self:
        sizes = [size_of(spans) for spans in keys]
        groups: list[list[int]] = []
        for sample in sorted(range(len(keys)), key=lambda sample: -sizes[sample]):
            if not groups or sizes[sample] < (1 - FULLEST_PADDING) * sizes[groups[-1][0]]:
                groups.append([])
            groups[-1].append(sample)
        widths = {sample: sizes[group[0]] for group in groups for sample in group}
        starts = dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))
        rows = {at: np.pad(positions_in(keys[at]), (0, width - sizes[at]), "edge") for at, width in widths.items()}
        own = (range(starts[at] + sizes[at] - length, starts[at] + sizes[at]) for at, length in enumerate(lengths))
        batches = [np.stack([rows[sample] for sample in group]) for group in groups]
        *on_device, places = (sent(torch.from_numpy(each), device) for each in (*batches, positions_in(tuple(own))))
        return cls(on_device, places)


def mix_each_sample(forward: Callable[..., Any], samples: PaddedSamples, *given: Any, **keywords: Any) -> Any:
    """transformers' own code for these blocks takes a batch's rows apart, and ignores the borders inside a row."""
    keywords.pop("sample_layout", None)
    hidden, *others = given or [keywords.pop("hidden_states")]
    rows = hidden.squeeze(0).index_select(0, torch.cat([each.flatten() for each in samples.batches]))
    pieces = zip(rows.split([each.numel() for each in samples.batches]), samples.batches, strict=True)
    outputs = [forward(piece.view(*batch.shape, -1), *others, **keywords) for piece, batch in pieces]
    mixed = [each[0] if isinstance(each, tuple) else each for each in outputs]
    flat = torch.cat([each.flatten(0, 1) for each in mixed]).index_select(0, samples.places)[None]
    return (flat, *[None] * (len(outputs[0]) - 1)) if isinstance(outputs[0], tuple) else flat


def in_long_samples(switch: int, lengths: Sequence[int], device: torch.device) -> Tensor:
    """For each token."""
    return sent(torch.from_numpy(np.repeat(np.array(lengths) > switch, lengths)), device)


def rotary_of_each_sample(
    forward: Callable[..., Any], switch: int, is_long: Tensor, hidden: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    """LongRoPE takes other frequencies for a whole call, once any position in it reaches `switch`."""
    reaching = functional.pad(position_ids, (0, 1), value=switch)  # the late positions may be on other ranks
    short, long = forward(hidden, position_ids.clamp(max=switch - 1)), forward(hidden, reaching)
    return tuple(torch.where(is_long[:, None], a[:, :-1], b) for a, b in zip(long, short, strict=True))
