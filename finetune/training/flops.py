"""`--flop_counter`: the floating-point operations that a second of training does."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from finetune.parallel.world import World
from finetune.tracking.records import StepRecord, tokens_per_second

log = logging.getLogger(__name__)


class FlopMeter:
    """Counting slows a step down. So one step gives the operations per token, and the later ones give the speed."""

    def __init__(self, steps: range, warm_up: int, world: World) -> None:
        self._counted_step = steps[min(warm_up, len(steps) - 1)] if steps else None
        self._world = world
        self._counter = _Counter()

    @contextmanager
    def measuring(self, step: int) -> Iterator[None]:
        if step == self._counted_step:
            with self._counter:
                yield
        else:
            yield

    def results(self, steps: Sequence[StepRecord]) -> dict[str, float]:
        """All ranks call this."""
        flops = sum(self._world.gather(self._counter.flops))
        if not flops or self._counted_step is None:
            log.warning("--flop_counter found no update to count. Lower --flop_counter_start, or train for longer.")
            return {}
        counted, *later = (step for step in steps if step.step >= self._counted_step)
        if not later:
            log.warning("TFLOP/s is too low, since only the counted step was left to time. Lower --flop_counter_start.")
        per_token = flops / counted.tokens
        per_second = per_token * tokens_per_second(later or [counted])
        return {"flops_per_token": per_token, "model_tflops": per_second / self._world.size / 1e12}


class _Counter(TorchDispatchMode):
    """`FlopCounterMode`'s formulas, without its rewriting of operators, which would change the step's rounding."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """The compiled kernels hold no matrix product, and have to run as in any other step."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back as this rank's part
        result = func(*args, **kwargs or {})
        operator = func.overloadpacket
        if formula := flop_registry.get(operator) or _MISSING_FORMULAS.get(str(operator)):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


def _attention(query: torch.Tensor, key: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * 2 * query.numel() * key.shape[-2]


def _attention_backward(_: torch.Tensor, query: torch.Tensor, key: torch.Tensor, *__: Any, **___: Any) -> int:
    return 5 * 2 * query.numel() * key.shape[-2]


_MISSING_FORMULAS: dict[str, Callable[..., int]] = {
    "aten.addmm_": flop_registry[torch.ops.aten.addmm],  # how the fast path adds an adapter's output
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
