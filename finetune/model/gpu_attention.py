"""Causal attention inside each sample, on torch's own kernels: all samples in one flash call, or each through SDPA.

Both take [heads, tokens, head size] and return [tokens, heads, head size]. A sample may have more keys than queries,
and then its last query goes with its last key.
"""

import inspect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from finetune.data.micro_batches import sent
from finetune.model.tiles import Tile, tiles_of

_TILE_QUERIES = 1024
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def running_totals(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return sent(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    totals: Sequence[torch.Tensor],
    longest: tuple[int, int],
    scale: float,
    window: int | None,
) -> torch.Tensor:
    """`totals` and `longest` describe the samples' queries, and then their keys."""
    if not _GROUPED:
        key, value = _for_each_head(query, key, value)
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    reach = -1 if window is None else window - 1
    output = varlen_attn(
        query, key, value, totals[0], totals[1], *longest, scale=scale, window_size=(reach, 0), **_GROUPED
    )
    assert isinstance(output, torch.Tensor)
    return output


def sdpa_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    key_lengths: Sequence[int],
    scale: float,
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    """A long sample goes in tiles that are recomputed, since masks and some of SDPA's kernels are quadratic."""
    key, value = _for_each_head(query, key, value)  # `enable_gqa` would send fp32 and masked calls to such a kernel
    outputs = []
    samples = query.split(list(lengths), 1), key.split(list(key_lengths), 1), value.split(list(key_lengths), 1)
    for queries, keys, values in zip(*samples, strict=True):
        for tile in tiles_of([queries.shape[1]], [keys.shape[1]], window, _TILE_QUERIES):
            attend = partial(_attend, tile, scale, dropout, queries[:, tile.queries], keys[:, tile.keys])
            part = values[:, tile.keys]
            outputs.append(attend(part) if tile.keep else checkpoint(attend, part, use_reentrant=False))
    return torch.cat(outputs)


def _attend(
    tile: Tile, scale: float, dropout: float, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    visible = None
    if tile.window is not None or key.shape[1] > query.shape[1]:
        distances = tile.distances(query.device)
        visible = (distances >= 0) & (distances < (tile.window or key.shape[1]))
    output = functional.scaled_dot_product_attention(
        query[None], key[None], value[None], visible, dropout, is_causal=visible is None, scale=scale
    )
    return output.squeeze(0).transpose(0, 1)


def _for_each_head(query: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.repeat_interleave(len(query) // len(tensor), dim=0) for tensor in tensors]
