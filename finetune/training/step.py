"""One optimizer step: the loss summed over all its target tokens, and divided once by their count."""

import logging
import math
import time
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import MicroBatch
from finetune.errors import TrainingError
from finetune.model.loss_scale import LossScale
from finetune.model.precision import Precision
from finetune.model.scorers import Scorer
from finetune.model.work import Work, divide_work
from finetune.parallel.layout import Layout, local_part
from finetune.parallel.world import World
from finetune.tracking.records import StepRecord
from finetune.training.optimizer import build_optimizer, build_scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingStep:
    scorer: Scorer
    layout: Layout
    optimizer: Optimizer
    scheduler: LRScheduler
    loss_scale: LossScale
    clip_norm: float | None
    seed: int
    world: World

    def __call__(self, loader: BatchLoader, index: int) -> StepRecord:
        """Run the step with this index, counted from 0."""
        started = time.perf_counter()
        # Dropout depends on the step's number alone, and not on what ran before it.
        seeds = np.random.SeedSequence([self.seed, index, self.world.random_stream])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        batches = loader.step_batches(index)
        work = divide_work(batches, self.scorer, self.layout.runner.passes_wanted, self.world)
        loss = grad_norm = None
        try:
            if work.target_tokens:
                loss = self._backward(work)
                grad_norm = self._update(index + 1, loss)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"Step {index + 1} ran out of memory. Lower --micro_batch_tokens (now {self.scorer.token_budget}) or "
                "add --activation_checkpointing, which leave the result as it is; or use --use_peft or --enable_fsdp."
            ) from error
        finally:
            self.optimizer.zero_grad()
        self.advance_schedule()
        return StepRecord(
            step=index + 1,
            epoch=index // loader.schedule.steps_per_epoch + 1,
            loss=loss,
            learning_rate=learning_rate,
            grad_norm=grad_norm,
            tokens=work.tokens,
            target_tokens=work.target_tokens,
            seconds=time.perf_counter() - started,
        )

    def advance_schedule(self, steps: int = 1) -> None:
        """The rate follows the step's number, so it also moves without an update, of which torch would warn."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self.scheduler.step()

    def rehearse(self) -> None:
        """Make a backward pass that changes nothing, if the layout's first one is not like its later ones."""
        if self.layout.needs_rehearsal:
            self._backward(Work([MicroBatch.filler(self.world.device)], tokens=1, target_tokens=1))
            self.optimizer.zero_grad()

    def _backward(self, work: Work) -> float:
        self.optimizer.zero_grad()  # a backward pass of the user's own may have left gradients
        self.scorer.model.train()
        with self.scorer.active():
            passes = self.scorer.passes(work.micro_batches)
            total = self.layout.backpropagate(passes, self.loss_scale.factor / work.target_tokens)
        return sum(self.world.gather_over_data(total)) / work.target_tokens

    def _update(self, step: int, loss: float) -> float | None:
        """Apply the gradients and return their norm, or None if fp16 overflowed and the step was skipped."""
        if not math.isfinite(loss):
            raise self._diverged(step, f"loss is {loss}")
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        scale = self.loss_scale.factor
        norm = self.layout.gradient_norm(parameters, self.world) / scale
        if not math.isfinite(norm):
            if not self.loss_scale.back_off():
                raise self._diverged(step, f"gradient's norm is {norm}")
            log.warning(
                f"fp16 overflowed, so step {step} is skipped. The loss scale is now {self.loss_scale.factor:g}."
            )
            return None
        if self.clip_norm is not None and norm > self.clip_norm:
            scale *= norm / self.clip_norm
        gradients = [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if gradients and scale != 1:
            torch._foreach_div_(gradients, scale)
        self.optimizer.step()
        self.loss_scale.count_good_step()
        return norm

    def _diverged(self, step: int, finding: str) -> TrainingError:
        precision = ", or use --mixed_precision bf16 or no" if self.loss_scale.enabled else ""
        return TrainingError(
            f"At step {step} the {finding}, so no update was made. Lower --lr or add --gradient_clipping{precision}."
        )


def build_step(
    scorer: Scorer,
    layout: Layout,
    precision: Precision,
    settings: Settings,
    steps_per_epoch: int,
    total_steps: int,
    world: World,
) -> TrainingStep:
    optimizer = build_optimizer(scorer.model, settings)
    return TrainingStep(
        scorer=scorer,
        layout=layout,
        optimizer=optimizer,
        scheduler=build_scheduler(optimizer, settings, steps_per_epoch, total_steps),
        loss_scale=LossScale(enabled=precision.compute == torch.float16),
        clip_norm=settings.gradient_clipping_threshold if settings.gradient_clipping else None,
        seed=settings.seed,
        world=world,
    )
