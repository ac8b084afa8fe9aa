"""Attention that stays inside each sample of a flat batch, behind transformers' `AttentionInterface`."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from finetune.data.micro_batches import MicroBatch
from finetune.model.cpu_attention import cpu_attention, tile_queries
from finetune.model.gpu_attention import flash_attention, running_totals, sdpa_attention
from finetune.model.tiles import Tile, tiles_of

ATTENTION_NAME = "finetune_per_sample"

# What other architectures ask of their attention, and this one does not do.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class SampleLayout:
    """Where the samples lie in a flat batch. Passed to the model as the keyword `sample_layout`.

    Not a dataclass, which FSDP would copy for each layer.
    """

    def __init__(self, batch: MicroBatch, flash: bool = False) -> None:
        self.lengths, self.key_lengths, self.key_positions = batch.lengths, batch.key_lengths, batch.key_positions
        self.needed_positions, device = batch.needed_positions, batch.input_ids.device
        self.totals = [running_totals(lengths, device) for lengths in (self.lengths, self.key_lengths) if flash]
        self.tiles_by_window: dict[int | None, list[Tile]] = {}

    def tiles(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        if window not in self.tiles_by_window:
            self.tiles_by_window[window] = tiles_of(self.lengths, self.key_lengths, window, tile_queries(dtype))
        return self.tiles_by_window[window]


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
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]. The kernel is chosen here."""
    for name, given in {"a mask": attention_mask, **{name: others.get(name) for name in _UNSUPPORTED}}.items():
        if given is not None:
            raise ValueError(f"its attention uses {name}")
    layout, scale = sample_layout, query.shape[-1] ** -0.5 if scaling is None else scaling
    # With fp32 weights under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).to(value.dtype) for tensor in (query, key, value))
    if layout.key_positions is not None:
        key, value = (_Repeated.apply(tensor, layout.key_positions) for tensor in (key, value))  # type: ignore[no-untyped-call]
    tiles = layout.tiles(sliding_window, value.dtype)
    if layout.totals and not dropout:
        longest = max(layout.lengths), max(layout.key_lengths)
        output = flash_attention(query, key, value, layout.totals, longest, scale, sliding_window)
    elif query.device.type == "cpu" and not dropout:
        output = cpu_attention(query, key, value, tiles, scale)
    else:
        output = sdpa_attention(query, key, value, layout.lengths, layout.key_lengths, scale, dropout, sliding_window)
    return output[None], None


class _Repeated(torch.autograd.Function):
    """A shared prefix's keys or values, once for each sample. Their many gradients are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(positions)
        ctx.tokens = tensor.shape[1]
        return tensor.transpose(0, 1).index_select(0, positions).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        rows = gradient.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
        summed = rows.new_zeros(ctx.tokens, *rows.shape[1:]).index_add_(0, ctx.saved_tensors[0], rows)
        return summed.to(gradient.dtype).transpose(0, 1), None
