"""Attention that stays inside each sample of a flat batch, behind transformers' `AttentionInterface`."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface

from finetune.model.cpu_attention import Tile, cpu_attention, tiles_of

ATTENTION_NAME = "finetune_per_sample"

# What other architectures ask of their attention, and this one does not do.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class SampleLayout:
    """The lengths of the samples in a flat batch. Passed to the model as the keyword `sample_layout`.

    Not a dataclass, which FSDP would copy for each layer.
    """

    def __init__(self, lengths: tuple[int, ...]) -> None:
        self.lengths = lengths
        self.tiles_by_window: dict[int | None, list[Tile]] = {}

    def tiles(self, window: int | None) -> list[Tile]:
        if window not in self.tiles_by_window:
            self.tiles_by_window[window] = tiles_of(self.lengths, window)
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
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # With fp32 weights under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    tiles = sample_layout.tiles(sliding_window)
    if query.device.type == "cpu" and not dropout:
        return cpu_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), tiles, scale)[None], None
    return sdpa_attention(query, key, value, sample_layout.lengths, scale, dropout, sliding_window), None


def sdpa_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: tuple[int, ...],
    scale: float,
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    # `enable_gqa` would send fp32 and masked calls to the kernel whose memory is quadratic.
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    for length, *sample in zip(lengths, *(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True):
        visible = None
        if window is not None and length > window:
            visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_().triu_(1 - window)
        output = functional.scaled_dot_product_attention(
            sample[0], sample[1], sample[2], visible, dropout, is_causal=visible is None, scale=scale
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)
