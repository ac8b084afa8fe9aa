"""Causal attention inside each sample, as plain matrix products.

On a CPU, SDPA's backward pass takes several times as long as these. The query heads that share a key head are folded
into the rows of one product.
"""

from typing import Any

import torch

from finetune.model.tiles import Tile


def tile_queries(dtype: torch.dtype) -> int:
    """Fewer keep a tile's scores in the cache, but products in 16 bits need more rows."""
    return 64 if dtype == torch.float32 else 128


def cpu_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: list[Tile], scale: float
) -> torch.Tensor:
    """Takes [heads, tokens, head size], and returns [tokens, heads, head size]."""
    with torch.autocast("cpu", enabled=False):
        output: torch.Tensor = _TiledAttention.apply(query, key, value, tiles, scale)  # type: ignore[no-untyped-call]
    return output


def _probabilities(query: torch.Tensor, key: torch.Tensor, tile: Tile, future: torch.Tensor) -> torch.Tensor:
    """[key heads, queries * group, keys], from queries of shape [key heads, tokens, group, head size]."""
    queries = query[:, tile.queries]
    key_heads, count, group, _ = queries.shape
    scores = torch.bmm(queries.flatten(1, 2), key[:, tile.keys].mT)
    by_query = scores.view(key_heads, count, group, -1)
    by_query[..., -count:] += future[:count, None, :count]
    if tile.window is not None:
        by_query.masked_fill_(tile.distances(query.device)[:, None] >= tile.window, -torch.inf)
    return torch.softmax(scores, -1, out=scores)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: list[Tile], scale: float
    ) -> torch.Tensor:
        key_heads, tokens = len(key), query.shape[1]
        group = query.shape[0] // key_heads
        grouped = query.unflatten(0, (key_heads, group)).transpose(1, 2)
        query = torch.mul(grouped, scale, out=query.new_empty(grouped.shape))
        key, value = key.contiguous(), value.contiguous()
        widest = max(tile.queries.stop - tile.queries.start for tile in tiles)
        future = query.new_full((widest, widest), -torch.inf).triu_(1)
        output = value.new_empty(tokens, key_heads, group, value.shape[-1])
        kept = []
        for tile in tiles:
            probabilities = _probabilities(query, key, tile, future)
            mixed = torch.bmm(probabilities, value[:, tile.keys])
            output[tile.queries] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
            kept.append(probabilities if tile.keep else None)
        ctx.save_for_backward(query, key, value, future, *kept)
        ctx.tiles, ctx.scale = tiles, scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, future, *kept = ctx.saved_tensors
        key_heads, tokens, group, size = query.shape
        output_grad = output_grad.unflatten(1, (key_heads, group)).transpose(0, 1).contiguous()
        query_grad = query.new_empty(tokens, key_heads, group, size)
        # Several tiles add to one key's gradient, so the sums are kept in fp32.
        key_grad, value_grad = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for tile, probabilities in zip(ctx.tiles, kept, strict=True):
            if probabilities is None:
                probabilities = _probabilities(query, key, tile, future)
            upstream = output_grad[:, tile.queries].flatten(1, 2)
            value_grad[:, tile.keys] += torch.bmm(probabilities.mT, upstream)
            scores_grad = torch.bmm(upstream, value[:, tile.keys].mT)
            torch._softmax_backward_data(scores_grad, probabilities, -1, probabilities.dtype, grad_input=scores_grad)
            key_grad[:, tile.keys] += torch.bmm(scores_grad.mT, query[:, tile.queries].flatten(1, 2))
            rows = torch.bmm(scores_grad, key[:, tile.keys])
            query_grad[tile.queries] = rows.unflatten(1, (-1, group)).transpose(0, 1)
        query_grad = query_grad.mul_(ctx.scale).flatten(1, 2).transpose(0, 1)
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None
