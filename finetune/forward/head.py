"""The targets' log-probabilities, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune.data.samples import NO_LOSS
from finetune.forward.host_embeddings import HostHead
from finetune.forward.kernels import Kernels, log_probs_leaving_probabilities, slopes_leaving_capped
from finetune.parallel.tensor import SplitHead

_LOGITS_PER_CHUNK = 2**24
_BLOCKS_IN_A_CHUNK = 8
_TIMES_ON_CUDA = 8  # whose matrix products need more rows

# From [rows, vocabulary] in fp32, each row's target and any further rows, to a value or several for each row.
OfLogits = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class AfterHead:
    """What a model does to its head's output: it may scale it, and then cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    @classmethod
    def measured(cls, of_head_output: Callable[[torch.Tensor], torch.Tensor], vocabulary: int) -> "AfterHead | None":
        """From what the model makes of a head that gives a ramp. None if it does something else."""
        ramp = torch.logspace(-12, 20, vocabulary, base=2.0)
        ramp[1:-1:2] *= -1
        logits = of_head_output(ramp.clone()).float().cpu()
        if logits.shape != ramp.shape:
            return None
        scale, highest = float(logits[0] / ramp[0]), float(logits[-1])
        found = cls(scale, highest if highest < scale * float(ramp[-1]) / 2 else None)
        return found if torch.allclose(found(ramp), logits, rtol=1e-5, atol=0) else None


def rows_per_chunk(vocabulary: int, device: torch.device) -> int:
    return max(_LOGITS_PER_CHUNK * (_TIMES_ON_CUDA if device.type == "cuda" else 1) // vocabulary, 1)


def target_log_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -functional.cross_entropy(logits, targets, reduction="none")


def in_chunks(
    head: Callable[[torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: int,
    function: OfLogits,
    after: AfterHead,
    *beside: torch.Tensor,
) -> torch.Tensor:
    """`function` of the logits `after(head(hidden))`. All chunks of rows but the last are recomputed for the gradient.

    A head that is split over ranks or kept on the host can give log-probabilities without joining its logits.
    """
    is_plain = function is target_log_probs
    if is_plain and isinstance(head, HostHead):
        return head.log_probs(hidden, targets)

    def of_chunk(rows: torch.Tensor, own: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if is_plain and isinstance(head, SplitHead):
            return head.log_probs(rows, own, after)
        if is_plain:
            return function(after(head(rows).float()), own)
        values = function(after(head(rows).float()), own.clamp(min=0), *others)
        return values * (own != NO_LOSS).view(-1, *[1] * (values.ndim - 1))

    size = rows_per_chunk(vocabulary, hidden.device)
    *recomputed, last = zip(*(each.split(size) for each in (hidden, targets, *beside)), strict=True)
    return torch.cat([*(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in recomputed), of_chunk(*last)])


def summed_log_probs(
    kernels: Kernels, weight: torch.Tensor, hidden: torch.Tensor, targets: torch.Tensor, cap: float | None = None
) -> torch.Tensor:
    """For a plain head, whose products are taken in the dtype of `hidden`.

    A sum's gradient is known up to a factor, so it is taken while each chunk's logits are at hand.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _SummedLogProbs.apply(kernels, weight, hidden, targets, cap)  # type: ignore[no-untyped-call,no-any-return]


class _SummedLogProbs(torch.autograd.Function):
    """It keeps the gradients of the negative sum, which are the probabilities less one at the target."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, weight: torch.Tensor, hidden: torch.Tensor, targets: torch.Tensor, cap: float | None
    ) -> Any:
        matrix, size = weight.to(hidden.dtype), rows_per_chunk(len(weight), hidden.device)
        # One buffer serves every chunk. New ones leave holes in the heap that the next chunk does not fit into.
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        log_probs, of_hidden, of_weight = [], hidden.new_empty(hidden.shape), None
        for rows, columns, of_rows in zip(
            *(each.split(size) for each in (hidden, targets[:, None], of_hidden)), strict=True
        ):
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)])
            slopes = kernels(slopes_leaving_capped, logits, cap) if cap else None
            log_probs.append(kernels(log_probs_leaving_probabilities, logits, columns))
            # From the logarithm, since a probability near 1 has lost its digits. `scatter_` would copy all into fp32.
            places = torch.arange(len(rows), device=rows.device)[:, None], columns
            of_logits = logits.index_put_(places, log_probs[-1].expm1().to(logits.dtype))
            if slopes is not None:
                of_logits *= slopes
            torch.mm(of_logits, matrix, out=of_rows)
            if ctx.needs_input_grad[1]:
                of_weight = _plus_product(of_weight, of_logits.T, rows)
        ctx.of_weight, ctx.of_hidden = of_weight, of_hidden
        return torch.cat(log_probs).sum()

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_weight, of_hidden, factor = ctx.of_weight, ctx.of_hidden, -factor
        del ctx.of_weight, ctx.of_hidden  # so that autograd can take them over without a copy, and a second pass fails
        for rows in of_hidden.split(rows_per_chunk(of_hidden.shape[1], of_hidden.device)):
            rows.copy_(rows.float() * factor)  # `mul_` would round the factor to 16 bits
        return None, None if of_weight is None else of_weight.mul_(factor), of_hidden, None, None


def _plus_product(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The sum is kept in fp32. A product in 16 bits is added in blocks, or it would need two more such matrices."""
    if left.dtype == torch.float32:
        return left @ right if total is None else total.addmm_(left, right)
    write = torch.Tensor.copy_ if total is None else torch.Tensor.add_
    total = left.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total
    size = max(rows_per_chunk(right.shape[1], right.device) // _BLOCKS_IN_A_CHUNK, 1)
    for sums, block in zip(total.split(size), left.split(size), strict=True):
        write(sums, block @ right)
    return total
