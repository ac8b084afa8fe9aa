"""AdamW and its schedules, and a step's update: the norm, clipping, and no change unless all is finite."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, StepLR

from finetune.config.training_settings import OptimisationSettings
from finetune.errors import TrainingError
from finetune.model.precision import LossScale, is_gpu_without_bf16
from finetune.parallel.layout import Layout, local_part
from finetune.parallel.world import World
from finetune.private_apis import foreach_div_
from finetune.training.compact_adamw import CompactAdamW, MomentFormat

log = logging.getLogger(__name__)


_MOMENTS: dict[str, MomentFormat] = {"AdamW": "as_weights", "anyprecision": "bf16", "adamw_8bit": "8bit"}


def build_optimizer(model: nn.Module, settings: OptimisationSettings) -> Optimizer:
    # One fused call takes the tensors of one mesh, and tensor parallelism leaves some weights off its own.
    by_mesh: dict[DeviceMesh | None, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    groups = [{"params": trained} for trained in by_mesh.values() or [[]]]  # a stage may have nothing to train
    has_bf16 = any(parameter.dtype == torch.bfloat16 for trained in by_mesh.values() for parameter in trained)
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    options |= {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    if has_bf16 or settings.optimizer != "AdamW":
        return CompactAdamW(groups, moments=_MOMENTS[settings.optimizer], seed=settings.seed, **options)
    # CPU, CUDA and MPS all have the fused kernel.
    return AdamW(groups, fused=True, **options)


def build_scheduler(
    optimizer: Optimizer, settings: OptimisationSettings, steps_per_epoch: int, total_steps: int
) -> LRScheduler:
    """A scheduler to be stepped after every optimizer step. No step is spent at a rate of zero."""
    warmup = settings.warmup_of(total_steps)
    if settings.lr_scheduler == "step" and not warmup:
        return StepLR(optimizer, step_size=steps_per_epoch, gamma=settings.gamma)

    def factor(done: int) -> float:
        progress = max(done - warmup, 0) / max(total_steps - warmup, 1)
        decay = {
            "step": settings.gamma ** (done // steps_per_epoch),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1.0,
        }
        return min((done + 1) / max(warmup, 1), 1) * decay[settings.lr_scheduler]

    return LambdaLR(optimizer, factor)


class Update:
    def __init__(
        self, optimizer: Optimizer, loss_scale: LossScale, clip_norm: float | None, layout: Layout, world: World
    ) -> None:
        self.optimizer = optimizer
        self.loss_scale = loss_scale
        self._clip_norm = clip_norm
        self._layout = layout
        self._world = world
        # Once set, the optimizer leaves the weights alone, also in steps that start before the host learns of it.
        self._diverged = torch.zeros((), dtype=torch.bool, device=world.device)

    def __call__(self, step: int, own_loss: torch.Tensor, count: int) -> Callable[[], tuple[float, float | None]]:
        """The result waits for the device, and gives the loss and the norm. That is None if fp16 skipped the step."""
        world, scale = self._world, self.loss_scale.factor
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        squares = self._layout.gradient_squares(parameters, world.device)
        of_ranks = world.stack(torch.stack([own_loss.to(squares), squares]))
        norm = (of_ranks[:, 1].sum() / world.stage_size).sqrt() / scale
        loss = of_ranks[world.data_ranks, 0].sum() / count

        failed = ~(loss.isfinite() & norm.isfinite())
        overflowed = failed & loss.isfinite() & ~self._diverged & (scale > 1)  # so the scale can be the cause
        self._diverged |= failed & ~overflowed
        skips = self._diverged | overflowed
        self.loss_scale.adjust(~skips, overflowed)
        lowered_scale = (overflowed * self.loss_scale.factor).to(norm)
        read = partial(self._read, step, torch.stack([loss, norm, lowered_scale]))

        gradients = [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
        is_offloaded = any(gradient.device != norm.device for gradient in gradients[:1])
        if not (is_offloaded or world.device.type == "mps"):  # whose kernel can skip a step from torch 2.13
            self.optimizer.found_inf = skips.float()  # type: ignore[attr-defined]
        elif skips:
            return read
        if gradients and (self._clip_norm is not None or self.loss_scale.enabled):
            divisor = (norm / (self._clip_norm or math.inf)).clamp(min=1) * scale
            foreach_div_(gradients, divisor.to(gradients[0].device, torch.float32))
        self.optimizer.step()
        return read

    def _read(self, step: int, figures: torch.Tensor) -> tuple[float, float | None]:
        loss, norm, lowered_scale = figures.tolist()
        if math.isfinite(loss) and math.isfinite(norm):
            return loss, norm
        if lowered_scale:
            log.warning(f"fp16 overflowed, so step {step} is skipped. The loss scale is now {lowered_scale:g}.")
            return loss, None
        self._diverged.zero_()  # in a notebook, the run may be mended and go on
        finding = f"gradient's norm is {norm}" if math.isfinite(loss) else f"loss is {loss}"
        wider = "no" if is_gpu_without_bf16(self._world.device) else "bf16 or no"
        precision = f", or use --mixed_precision {wider}" if self.loss_scale.enabled else ""
        raise TrainingError(
            f"At step {step} the {finding}, so no update was made. Lower --lr or add --gradient_clipping{precision}."
        )
