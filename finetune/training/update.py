"""From a step's gradients to new weights: the norm, clipping, and no update unless all is finite."""

import logging
import math
from collections.abc import Callable

import torch
from torch.optim import AdamW, Optimizer

from finetune.errors import TrainingError
from finetune.model.loss_scale import LossScale
from finetune.parallel.layout import Layout, local_part
from finetune.parallel.world import World

log = logging.getLogger(__name__)


class Update:
    def __init__(
        self, optimizer: Optimizer, loss_scale: LossScale, clip_norm: float | None, layout: Layout, world: World
    ) -> None:
        self.optimizer = optimizer
        self.loss_scale = loss_scale
        self._clip_norm = clip_norm
        self._layout = layout
        self._world = world
        # Once set, fused AdamW leaves the weights alone, also in steps that start before the host learns of it.
        self._diverged = torch.zeros((), device=world.device)

    def __call__(self, step: int, own_loss: torch.Tensor, targets: int) -> Callable[[], tuple[float, float | None]]:
        """The result waits for the device, and gives the loss and the norm. That is None if fp16 skipped the step."""
        world, scale = self._world, self.loss_scale.factor
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        squares = self._layout.gradient_squares(parameters, world.device)
        of_ranks = world.stack(torch.stack([own_loss.to(squares), squares]))
        norm = (of_ranks[:, 1].sum() / world.stage_size).sqrt() / scale
        figures = torch.stack([of_ranks[world.data_ranks, 0].sum() / targets, norm])

        gradients = [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
        is_offloaded = any(gradient.device != norm.device for gradient in gradients[:1])
        can_skip_itself = isinstance(self.optimizer, AdamW) and world.device.type != "mps"  # there, from torch 2.13
        if can_skip_itself and not (self.loss_scale.enabled or is_offloaded):
            self._diverged += ~figures.isfinite().all()
            self.optimizer.found_inf = self._diverged.clamp_(max=1)  # type: ignore[attr-defined]
        elif (known := self._read(step, figures))[1] is None:
            return lambda: known
        if gradients and (self._clip_norm is not None or scale != 1):
            divisor = (norm / (self._clip_norm or math.inf)).clamp(min=1) * scale
            torch._foreach_div_(gradients, divisor.to(gradients[0].device, torch.float32))
        self.optimizer.step()
        self.loss_scale.count_good_step()
        return lambda: self._read(step, figures)

    def _read(self, step: int, figures: torch.Tensor) -> tuple[float, float | None]:
        loss, norm = figures.tolist()
        if math.isfinite(loss) and math.isfinite(norm):
            return loss, norm
        if math.isfinite(loss) and self.loss_scale.back_off():
            log.warning(
                f"fp16 overflowed, so step {step} is skipped. The loss scale is now {self.loss_scale.factor:g}."
            )
            return loss, None
        self._diverged.zero_()  # in a notebook, the run may be mended and go on
        finding = f"gradient's norm is {norm}" if math.isfinite(loss) else f"loss is {loss}"
        precision = ", or use --mixed_precision bf16 or no" if self.loss_scale.enabled else ""
        raise TrainingError(
            f"At step {step} the {finding}, so no update was made. Lower --lr or add --gradient_clipping{precision}."
        )
