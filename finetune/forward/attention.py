"""Attention that stays inside each sample of a flat batch, behind transformers' `AttentionInterface`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface

from finetune.data.micro_batches import MicroBatch
from finetune.data.stretches import Hand
from finetune.forward.flash_attention import FlashPlan, flash_attention, suits_flash
from finetune.forward.lora import Masks
from finetune.forward.mixers import PaddedSamples
from finetune.forward.tiled_attention import (
    EXPLICIT_QUERIES,
    TILE_QUERIES,
    cpu_attention,
    explicit_attention,
    sdpa_attention,
    tile_queries,
    tiles_of,
)

ATTENTION_NAME = "finetune_per_sample"


class Kind(NamedTuple):
    """All that decides which kernel a layer's attention takes."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None
    cap: float | None
    has_sinks: bool


class SampleLayout:
    """Where the samples lie in a flat batch. Passed to the model as the keyword `sample_layout`.

    Not a dataclass, which FSDP would copy for each layer.
    """

    def __init__(
        self, batch: MicroBatch, flash: bool = False, masks: Masks | None = None, hand: Hand | None = None
    ) -> None:
        """With `hand`, the layer gets only those tokens, and the others' keys come from the two functions below."""
        self.flash, self.masks = flash, masks or {}
        self.of_all_ranks: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.with_earlier: Callable[..., list[torch.Tensor]] | None = None
        self.kinds: dict[Kind, None] = {}  # those that the layers have asked for, in order
        samples, device = hand or (batch.lengths, batch.keys), batch.input_ids.device
        self.tiles = cache(partial(tiles_of, *samples))
        self.flash_plan = cache(partial(FlashPlan, *samples, device=device))
        self.padded = cache(partial(PaddedSamples.of, *samples, device))

    def with_other_tokens(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Takes and returns [heads, tokens, head size]."""
        rows = [each.transpose(0, 1) for each in (key, value)]
        rows = list(map(self.of_all_ranks, rows)) if self.of_all_ranks else rows
        return [each.transpose(0, 1) for each in (self.with_earlier(*rows) if self.with_earlier else rows)]


class InProgress:
    """The layout, for the parts of a layer that are not handed it.

    In a pipeline other micro-batches come between a layer and its recomputation, so its attention sets this again.
    """

    layout: SampleLayout

    @property
    def masks(self) -> Masks:
        return self.layout.masks


def register_attention() -> None:
    AttentionInterface.register(ATTENTION_NAME, per_sample_attention)


def per_sample_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    sample_layout: SampleLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # each head's sink: the score of one more key, whose value is zero
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]. The kernel is chosen here."""
    for name, given in {"a mask": attention_mask, "position_bias": others.get("position_bias")}.items():
        if given is not None:
            raise ValueError(f"its attention uses {name}")
    layout, scale = sample_layout, query.shape[-1] ** -0.5 if scaling is None else scaling
    # With fp32 weights under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).to(value.dtype) for tensor in (query, key, value))
    key, value = layout.with_other_tokens(key, value)
    layout.kinds[Kind(len(query), len(key), key.shape[-1], sliding_window, softcap, s_aux is not None)] = None
    if layout.flash and not (dropout or softcap) and suits_flash(key.shape[-1], value.shape[-1]):
        output = flash_attention(query, key, value, layout.flash_plan(sliding_window), scale, s_aux)
    elif softcap or s_aux is not None:
        tiles = layout.tiles(sliding_window, EXPLICIT_QUERIES)
        output = explicit_attention(query, key, value, tiles, scale, dropout, softcap, s_aux)
    elif query.device.type == "cpu" and not dropout:
        output = cpu_attention(query, key, value, layout.tiles(sliding_window, tile_queries(value.dtype)), scale)
    else:
        output = sdpa_attention(query, key, value, layout.tiles(sliding_window, TILE_QUERIES), scale, dropout)
    return output[None], None
