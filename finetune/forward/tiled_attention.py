"""Causal attention inside each sample, in tiles of queries. That skips most of the masked half and bounds the memory.

A CPU takes plain matrix products, since SDPA's backward pass takes several times as long there. SDPA serves GPUs
without flash attention, MPS, and attention dropout. Neither has a soft cap or sinks, which take the definition.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.micro_batches import Spans, size_of, sliced
from finetune.forward.recomputation import recomputed
from finetune.private_apis import softmax_backward_

# The probabilities grow with the square of the length, so a longer sample recomputes them in the backward pass.
LONGEST_KEPT = 1024


TILE_QUERIES = 1024
EXPLICIT_QUERIES = 512


class Tile(NamedTuple):
    """Its last query and its last key are the same token."""

    queries: slice
    keys: Spans
    window: int | None  # set only if it hides a key of this tile from a query
    keep: bool

    def distances(self, device: torch.device) -> torch.Tensor:
        """[queries, keys]: how far back each key lies."""
        counts = self.queries.stop - self.queries.start, size_of(self.keys)
        queries, keys = (torch.arange(-count, 0, device=device) for count in counts)
        return queries[:, None] - keys

    def visible(self, device: torch.device) -> torch.Tensor:
        distances = self.distances(device)
        return (distances >= 0) & (distances < (self.window or distances.shape[1]))


def tiles_of(lengths: Sequence[int], keys: Sequence[Spans], window: int | None, size: int) -> list[Tile]:
    tiles, start = [], 0
    for length, spans in zip(lengths, keys, strict=True):
        shared = size_of(spans) - length
        for first, stop in pairwise(_cuts(length, size)):
            first_key = 0 if window is None else max(0, shared + first - window + 1)
            tiles.append(
                Tile(
                    slice(start + first, start + stop),
                    sliced(spans, first_key, shared + stop),
                    window if window is not None and shared + stop - first_key > window else None,
                    shared + length <= LONGEST_KEPT,
                )
            )
        start += length
    return tiles


def _cuts(length: int, size: int) -> list[int]:
    """About evenly, at round numbers, so that samples have tiles of the same shape, which share a kernel."""
    count, grain = max(round(length / size), 1), size // 4
    return [*(round(length * index / count / grain) * grain for index in range(count)), length]


def sdpa_attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], scale: float, dropout: float
) -> Tensor:
    """Takes [heads, tokens, head size], and returns [tokens, heads, head size].

    A long sample's tiles are recomputed, since masks and some of SDPA's kernels are quadratic. So is a tile that would
    keep a copy of a long prefix.
    """
    return _in_tiles(partial(_by_sdpa, scale, dropout), query, key, value, tiles)


def explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Sequence[Tile],
    scale: float,
    dropout: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """As `sdpa_attention`. Every tile is recomputed, since it would keep its scores several times over."""
    attend = partial(_by_definition, scale, dropout, cap, sinks)
    return _in_tiles(attend, query, key, value, [tile._replace(keep=False) for tile in tiles])


def _in_tiles(
    of_tile: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile]
) -> Tensor:
    # One split, whose backward pass is one concatenation. Slices would each fill a gradient of the whole size.
    cuts = sorted({0, key.shape[1], *(end for tile in tiles for span in tile.keys for end in (span.start, span.stop))})
    sizes = [stop - start for start, stop in pairwise(cuts)]
    # Many samples add to the gradient of a long prefix, and these sums are kept in fp32.
    summed = torch.float32 if any(map(_has_long_prefix, tiles)) else key.dtype
    keys, values = (tensor.to(summed).split(sizes, 1) for tensor in (key, value))
    outputs = []
    for tile, queries in zip(tiles, query.split([_queries(tile) for tile in tiles], 1), strict=True):
        attend, places = partial(_attend, of_tile, tile), _pieces(tile.keys, cuts)
        given = queries, *(pieces[at] for pieces in (keys, values) for at in places)
        outputs.append(attend(*given) if tile.keep and not _has_long_prefix(tile) else recomputed(attend, *given))
    return torch.cat(outputs)


def _queries(tile: Tile) -> int:
    return int(tile.queries.stop - tile.queries.start)


def _has_long_prefix(tile: Tile) -> bool:
    return sum(map(len, tile.keys[:-1])) > _queries(tile)


def _pieces(spans: Spans, cuts: Sequence[int]) -> list[int]:
    return [at for span in spans for at in range(bisect_left(cuts, span.start), bisect_left(cuts, span.stop))]


def _attend(of_tile: Callable[..., Tensor], tile: Tile, query: Tensor, *pieces: Tensor) -> Tensor:
    """The pieces are the keys', and then the values'."""
    half = len(pieces) // 2
    key, value = _for_each_head(pieces[:half], query), _for_each_head(pieces[half:], query)
    return of_tile(tile, query, key, value).transpose(0, 1)


def _by_sdpa(scale: float, dropout: float, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_square = tile.window is None and key.shape[1] == query.shape[1]
    visible = None if is_square else tile.visible(query.device)
    return functional.scaled_dot_product_attention(
        query[None], key[None], value[None], visible, dropout, is_causal=is_square, scale=scale
    ).squeeze(0)


def _by_definition(
    scale: float,
    dropout: float,
    cap: float | None,
    sinks: Tensor | None,
    tile: Tile,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    scores = (query @ key.mT).float()
    scores = (scores * (scale / cap)).tanh() * cap if cap else scores * scale
    scores = scores.masked_fill_(~tile.visible(query.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, query.shape[1], 1)], -1)
    return functional.dropout(scores.softmax(-1)[..., : key.shape[1]].to(value.dtype), dropout) @ value


def _for_each_head(pieces: tuple[Tensor, ...], query: Tensor) -> Tensor:
    """`enable_gqa` would send fp32 and masked calls to a quadratic kernel."""
    joined = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
    return joined.to(query.dtype).repeat_interleave(len(query) // len(joined), dim=0)


def tile_queries(dtype: torch.dtype) -> int:
    """Fewer keep a tile's scores in the cache, but products in 16 bits need more rows."""
    return 64 if dtype == torch.float32 else 128


def vector_width(dtype: torch.dtype) -> int:
    """A tile reads on to a multiple of this many keys, and masks them. The kernels are slow on a row's odd end."""
    return 64 // dtype.itemsize


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float) -> Tensor:
    """As `sdpa_attention`. The query heads that share a key head are folded into the rows of one product."""
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _TiledAttention.apply(query, key, value, tiles, scale)  # type: ignore[no-untyped-call]
    return output


def _keys_read(tile: Tile, dtype: torch.dtype) -> Spans:
    *earlier, last = tile.keys
    return *earlier, range(last.start, last.stop + -size_of(tile.keys) % vector_width(dtype))


def _joined(tensor: Tensor, spans: Spans) -> Tensor:
    parts = [tensor[:, span.start : span.stop] for span in spans]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _add_to(sums: Tensor, spans: Spans, terms: Tensor) -> None:
    for span, part in zip(spans, terms.split([len(span) for span in spans], 1), strict=True):
        sums[:, span.start : span.stop].add_(part)


def _future(tiles: list[Tile], dtype: torch.dtype) -> Tensor:
    """A causal mask with room on both sides: row i hides the columns after i + the vector width."""
    width, widest = vector_width(dtype), max(tile.queries.stop - tile.queries.start for tile in tiles)
    return torch.full((widest, widest + 2 * width), -torch.inf, dtype=dtype, device="cpu").triu_(1 + width)


def _probabilities(queries: Tensor, keys: Tensor, tile: Tile, future: Tensor) -> Tensor:
    """[key heads, queries * group, keys]."""
    scores, width = torch.bmm(queries, keys.mT), vector_width(keys.dtype)
    count, seen = tile.queries.stop - tile.queries.start, size_of(tile.keys)
    by_query = scores.view(len(keys), count, -1, keys.shape[1])
    vectors, rest = divmod(seen - count, width)
    masked = by_query[..., vectors * width :]
    masked += future[:count, None, width - rest : width - rest + masked.shape[-1]]
    if tile.window is not None:
        by_query[..., :seen].masked_fill_(tile.distances(keys.device)[:, None] >= tile.window, -torch.inf)
    return torch.softmax(scores, -1, out=scores)


def _by_key_head(rows: Tensor, key_heads: int) -> Tensor:
    """A view of [tokens, heads, head size] as [key heads, tokens, group, head size]."""
    return torch.unflatten(rows, 1, (key_heads, -1)).transpose(0, 1)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float) -> Tensor:
        future = _future(tiles, key.dtype)
        key, value = (functional.pad(tensor, (0, 0, 0, vector_width(tensor.dtype))) for tensor in (key, value))
        output = value.new_empty(query.shape[1], len(query), value.shape[-1])
        query, outputs = _by_key_head(query.transpose(0, 1), len(key)), _by_key_head(output, len(key))
        kept: list[Tensor | None] = []
        tiles = tiles[::-1]  # so that a tile's scores fit into the room that the last one's leave in the heap
        for tile in tiles:
            rows, read = query[:, tile.queries], _keys_read(tile, key.dtype)
            queries = torch.mul(rows, scale, out=rows.new_empty(rows.shape)).flatten(1, 2)
            probabilities = _probabilities(queries, _joined(key, read), tile, future)
            outputs[:, tile.queries] = torch.bmm(probabilities, _joined(value, read)).unflatten(1, rows.shape[1:3])
            kept += [queries, probabilities if tile.keep else None]
            del probabilities
        ctx.save_for_backward(key, value, *kept)
        ctx.tiles, ctx.scale, ctx.query_shape = tiles, scale, (*output.shape[:2], key.shape[-1])
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *kept = ctx.saved_tensors
        future, query_grad = _future(ctx.tiles, key.dtype), key.new_empty(ctx.query_shape)
        output_grads, query_grads = (_by_key_head(tensor, len(key)) for tensor in (output_grad, query_grad))
        # Several tiles add to one key's gradient, so the sums are kept in fp32.
        key_grad, value_grad = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for tile, queries, probabilities in zip(ctx.tiles, kept[::2], kept[1::2], strict=True):
            read, rows = _keys_read(tile, key.dtype), query_grads[:, tile.queries]
            keys, upstream = _joined(key, read).contiguous(), output_grads[:, tile.queries].contiguous().flatten(1, 2)
            if probabilities is None:
                probabilities = _probabilities(queries, keys, tile, future)
            _add_to(value_grad, read, torch.bmm(probabilities.mT, upstream))
            scores_grad = torch.bmm(upstream, _joined(value, read).mT)
            softmax_backward_(scores_grad, probabilities)
            _add_to(key_grad, read, torch.bmm(scores_grad.mT, queries))
            torch.mul(torch.bmm(scores_grad, keys).view(rows.shape), ctx.scale, out=rows)
            del scores_grad, keys  # before the next tile's are made
        unpadded = (sums[:, : -vector_width(key.dtype)].to(key.dtype) for sums in (key_grad, value_grad))
        return query_grad.transpose(0, 1), *unpadded, None, None
