"""Causal attention inside each sample on torch's flash kernels, which take a whole micro-batch in one call.

A long prefix that samples share is not copied for each. All their queries attend to it in a second call, and the two
results are merged by their log-sum-exps, as in Hydragen (arXiv 2402.05099). A sink is merged in the same way.
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from finetune.data.micro_batches import Spans, positions_in, sent, size_of, sliced
from finetune.data.samples import Integers
from finetune.private_apis import flash_attention_backward, flash_attention_forward

# Older versions hand grouped heads to the kernel without being asked.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def suits_flash(key_size: int, value_size: int) -> bool:
    """Whether the kernels take heads of these sizes."""
    return key_size == value_size and key_size <= 256 and not key_size % 8


class _Sequences(NamedTuple):
    """The sizes of one call, in the order of the kernel's arguments."""

    query_totals: Tensor
    key_totals: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Self:
        totals = (torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32) for each in (queries, keys))
        query_totals, key_totals = (sent(each, device) for each in totals)
        # Told of single queries, the kernel takes a path for decoding, whose log-sum-exp has another layout.
        return cls(query_totals, key_totals, max(*queries, 2), max(keys))


class _Group(NamedTuple):
    """Neighbouring samples, and how many leading keys all of them take from earlier ones."""

    samples: range
    prefix: int


class FlashPlan:
    """The calls for one micro-batch and window, which all layers share."""

    def __init__(self, lengths: Sequence[int], keys: Sequence[Spans], window: int | None, device: torch.device) -> None:
        shared = [size_of(spans) - length for length, spans in zip(lengths, keys, strict=True)]
        self.reach = window - 1 if window is not None and window < max(map(size_of, keys)) else -1
        groups = list(_groups(lengths, shared, keys))[::-1] if self.reach < 0 and any(shared) else []
        skipped = [0 if self.reach < 0 else max(count - self.reach, 0) for count in shared]
        for samples, prefix in groups:
            skipped[samples.start : samples.stop] = [prefix] * len(samples)
        own = [sliced(spans, first, size_of(spans)) for spans, first in zip(keys, skipped, strict=True)]
        prefixes = [sliced(keys[samples.start], 0, prefix) for samples, prefix in groups]
        starts = [0, *itertools.accumulate(lengths)]
        followers = tuple(range(starts[samples.start], starts[samples.stop]) for samples, _ in groups)

        def on_device(spans: Spans) -> Tensor:
            return sent(torch.from_numpy(positions_in(spans)), device)

        self.own = _Sequences.of(lengths, [size_of(spans) for spans in own], device)
        self.own_keys = sum(map(size_of, own))
        read = tuple(itertools.chain(*own, *prefixes))
        ends = [0, *(span.stop for span in read)]
        are_leading = not groups and all(span.start == end for span, end in zip(read, ends, strict=False))
        self.key_positions = None if are_leading else on_device(read)
        self.prefixes: tuple[Tensor, _Sequences] | None = None
        if groups:
            sizes = [len(span) for span in followers], [prefix for _, prefix in groups]
            self.prefixes = on_device(followers), _Sequences.of(*sizes, device)


def _groups(lengths: Sequence[int], shared: Sequence[int], keys: Sequence[Spans]) -> Iterator[_Group]:
    """The cut into groups that copies the fewest keys: a group of n samples saves n - 1 copies of its prefix.

    A prefix is worth a second call only if those copies would move more than the group's own tokens.
    """
    counts, saved, firsts = np.array(shared), np.zeros(len(shared) + 1, dtype=np.int64), []
    # With context parallelism, neighbours may be pieces of unrelated samples.
    with_next = np.array([*map(_in_common, keys, keys[1:]), 0])

    def prefixes(end: int) -> Integers:
        """Of the groups that end here, from the smallest."""
        limits = np.minimum(counts[:end], np.append(with_next[: end - 1], counts[end - 1]))
        return np.minimum.accumulate(limits[::-1])

    for end in range(1, len(shared) + 1):  # the best cut of the first `end` samples, by the size of its last group
        savings = saved[:end][::-1] + np.arange(end) * prefixes(end)
        saved[end] = savings.max()
        firsts.append(end - 1 - int(savings.argmax()))
    end = len(shared)
    while end:
        first = firsts[end - 1]
        prefix = int(prefixes(end)[end - 1 - first])
        if (end - first - 1) * prefix > sum(lengths[first:end]):
            yield _Group(range(first, end), prefix)
        end = first


def _in_common(first: Spans, second: Spans) -> int:
    """How many leading keys. A place has one past, so spans that start alike have all before them alike."""
    return sum(min(len(one), len(other)) for one, other in zip(first, second, strict=False) if one.start == other.start)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: FlashPlan, scale: float, sinks: Tensor | None
) -> Tensor:
    """Takes [heads, tokens, head size], and returns [tokens, heads, head size]."""
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    if plan.key_positions is None and len(key) > plan.own_keys:  # the others are for other ranks
        key, value = key[: plan.own_keys], value[: plan.own_keys]
    if plan.key_positions is None and sinks is None:
        output = varlen_attn(query, key, value, *plan.own, scale=scale, window_size=(plan.reach, 0), **_GROUPED)
    else:
        with torch.autocast(query.device.type, enabled=False):
            output = _Merged.apply(query, key, value, sinks, plan, scale)  # type: ignore[no-untyped-call]
    assert isinstance(output, Tensor)
    return output


class _Merged(torch.autograd.Function):
    """On the operators under `varlen_attn`, whose own backward pass cannot be given the merged log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: FlashPlan, scale: float
    ) -> Tensor:
        def attend(*arguments: Any, reach: int | None) -> Any:
            causal, options = _masking(reach)
            return flash_attention_forward(*arguments, 0.0, causal, False, scale=scale, **options)

        own, of_prefixes = _gathered(key, value, plan)
        output, logsumexp, *ctx.random_state, _ = attend(query, *own, *plan.own, reach=plan.reach)
        if plan.prefixes:
            rows, sequences = plan.prefixes
            far, far_sums, *_ = attend(query.index_select(0, rows), *of_prefixes, *sequences, reach=None)
            near_sums = logsumexp.index_select(1, rows)
            share = (far_sums - near_sums).sigmoid().T[..., None].to(output.dtype)
            output.index_copy_(0, rows, output.index_select(0, rows).lerp_(far, share))
            logsumexp.index_copy_(1, rows, torch.logaddexp(near_sums, far_sums))
        if sinks is not None:
            output.mul_((logsumexp - sinks[:, None]).sigmoid().T[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks.float()[:, None])
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.plan, ctx.scale = plan, scale
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def gradients(*arguments: Any, reach: int | None) -> Any:
            causal, options = _masking(reach)
            given = *arguments, 0.0, causal, *ctx.random_state
            return flash_attention_backward(*given, scale=ctx.scale, **options)

        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        plan, upstream, of_sinks = ctx.plan, upstream.contiguous(), None
        if ctx.needs_input_grad[3]:
            along = (upstream.float() * output).sum(-1).T
            of_sinks = -((sinks[:, None] - logsumexp).exp() * along).sum(1)
        own, of_prefixes = _gathered(key, value, plan)
        of_query, *of_gathered = gradients(upstream, query, *own, output, logsumexp, *plan.own, reach=plan.reach)
        if plan.key_positions is None:
            return of_query, *of_gathered, of_sinks, None, None
        if plan.prefixes:
            rows, sequences = plan.prefixes
            upstream, query, output = (tensor.index_select(0, rows) for tensor in (upstream, query, output))
            sums = logsumexp.index_select(1, rows)
            of_rows, *of_far = gradients(upstream, query, *of_prefixes, output, sums, *sequences, reach=None)
            of_query.index_add_(0, rows, of_rows)
            of_gathered = [torch.cat(pair) for pair in zip(of_gathered, of_far, strict=True)]
        # Many samples may add to one key's gradient, so the sums are kept in fp32.
        of_key, of_value = (
            each.new_zeros(each.shape, dtype=torch.float32).index_add_(0, plan.key_positions, gathered.float())
            for each, gathered in zip((key, value), of_gathered, strict=True)
        )
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype), of_sinks, None, None


def _gathered(key: Tensor, value: Tensor, plan: FlashPlan) -> tuple[list[Tensor], list[Tensor]]:
    """The keys and values of the first call, and those of the second."""
    if plan.key_positions is None:
        return [key, value], []
    both = [tensor.index_select(0, plan.key_positions) for tensor in (key, value)]
    return [each[: plan.own_keys] for each in both], [each[plan.own_keys :] for each in both]


def _masking(reach: int | None) -> tuple[bool, dict[str, int]]:
    """As `varlen_attn` spells it. A reach of -1 is causal without a window, and None hides nothing."""
    left, right = (-1, -1) if reach is None else (reach, 0)
    return reach == -1, {"window_size_left": left, "window_size_right": right}
