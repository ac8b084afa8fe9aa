"""One optimizer step: the objective's loss summed over all its micro-batches, and divided once by its count."""

import gc
import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from finetune.config.training_settings import OptimisationSettings
from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import MicroBatch, Share
from finetune.errors import TrainingError, is_out_of_memory
from finetune.forward.base import Forward
from finetune.forward.recomputation import recompute_short_batches_too, training_mode
from finetune.model.precision import LossScale, Precision
from finetune.objectives.base import DividedStep, Objective, divide_step, passes_of
from finetune.objectives.scoring import SequenceScorer
from finetune.parallel.layout import Layout
from finetune.parallel.world import World
from finetune.tracking.records import StepRecord
from finetune.training.balancing import Balancing
from finetune.training.optimizers import Update, build_optimizer, build_scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingStep:
    objective: Objective
    balancing: Balancing
    forward: Forward
    layout: Layout
    update: Update
    scheduler: LRScheduler
    seed: int
    world: World

    def __call__(self, loader: BatchLoader, index: int) -> Callable[[], StepRecord]:
        """Start the step with this index, counted from 0. The result waits for the device, and gives the record."""
        started = time.perf_counter()
        optimizer = self.update.optimizer
        learning_rate = float(optimizer.param_groups[0]["lr"])
        try:
            self.objective.begin(
                loader, range(index, index + 1), SequenceScorer(self.forward, self.layout.runner, self.world)
            )
            divided, loss = self._backward_within_memory(self.objective.share(loader, index), index)
            read_figures = None if loss is None else self.update(index + 1, loss, divided.count)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Step {index + 1} ran out of memory, with --micro_batch_tokens at {self.forward.token_budget:,}. "
                "Lower that or add --activation_checkpointing, which leave the result as it is; or use --use_peft or "
                "--enable_fsdp. For long rows, add --sequence_tiling, --offload_activations or --context_parallel. "
                "`finetune plan` shows what takes the memory."
            ) from error
        finally:
            optimizer.zero_grad()
        read_load = dict if loss is None else self.balancing.figures()
        read_own = self.objective.figures(self.objective.own_sums(self.world.device), self.world)
        known, completions = self.objective.step_figures, self.objective.completions
        schedule_before = self.scheduler.state_dict()
        self.advance_schedule()
        seconds, tokens, targets = time.perf_counter() - started, divided.tokens, divided.target_tokens

        def read() -> StepRecord:
            waiting_since = time.perf_counter()
            try:
                loss, grad_norm = read_figures() if read_figures else (None, None)
            except TrainingError:  # neither this step nor a later one was applied
                self.scheduler.load_state_dict(schedule_before)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate
                raise
            return StepRecord(
                step=index + 1,
                epoch=index // loader.schedule.steps_per_epoch + 1,
                loss=loss,
                learning_rate=learning_rate,
                grad_norm=grad_norm,
                tokens=tokens,
                target_tokens=targets,
                figures=known | read_own() | read_load(),
                completions=completions,
                seconds=seconds + time.perf_counter() - waiting_since,
            )

        return read

    def advance_schedule(self, steps: int = 1) -> None:
        """The rate follows the step's number, so it also moves without an update, of which torch would warn."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self.scheduler.step()

    def rehearse(self) -> None:
        """Make a backward pass that changes nothing, if the layout's first one is not like its later ones."""
        if self.layout.needs_rehearsal:
            self._backward(DividedStep([MicroBatch.filler(self.world.device)], tokens=1, target_tokens=1, count=1))
            self.update.optimizer.zero_grad()

    def _backward_within_memory(self, share: Share, index: int) -> tuple[DividedStep, torch.Tensor | None]:
        """One process can start over with smaller micro-batches. Several cannot, as the others wait in a collective."""
        while True:
            # Dropout depends on the step's number alone, and not on what ran before it.
            seeds = np.random.SeedSequence([self.seed, index, self.world.random_stream])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
            divided = divide_step(share, self.objective, self.forward, self.layout.runner.passes_wanted, self.world)
            try:
                return divided, self._backward(divided) if divided.count else None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.world.size > 1:
                    raise
                halves = [sum(batch.lengths) // 2 for batch in divided.micro_batches if len(batch.samples) > 1]
                halves = [half for half in halves if 0 < half < self.forward.token_budget]
                if not ((recompute_short_batches_too(self.forward.model) or halves) and self.layout.abandon_pass()):
                    raise
            self.forward.token_budget = max(halves, default=self.forward.token_budget)
            remedy = f"with --micro_batch_tokens {self.forward.token_budget}" if halves else "with more recomputation"
            log.warning(f"Step {index + 1} ran out of memory. It starts over, and the run goes on {remedy}.")
            gc.collect()  # the failed pass's graph

    def _backward(self, divided: DividedStep) -> torch.Tensor:
        self.update.optimizer.zero_grad()  # a failed pass, or one of the user's own, may have left gradients
        batches, scale = divided.micro_batches, self.update.loss_scale.factor
        passes = passes_of(batches, self.objective, self.forward)
        with (
            training_mode(self.forward.model, self.objective.drops_out),
            self.forward.active(),
            self.balancing.over(batches, passes, self.layout.runner, scale) as balanced,
        ):
            return self.layout.backpropagate(balanced, scale / divided.count)


def build_step(
    objective: Objective,
    forward: Forward,
    layout: Layout,
    precision: Precision,
    settings: OptimisationSettings,
    steps_per_epoch: int,
    total_steps: int,
    world: World,
) -> TrainingStep:
    optimizer = build_optimizer(forward.model, settings)
    clip_norm = settings.gradient_clipping_threshold if settings.gradient_clipping else None
    loss_scale = LossScale(precision.compute == torch.float16, world.device)
    return TrainingStep(
        objective=objective,
        balancing=Balancing(forward, settings.router_loss_weight, world),
        forward=forward,
        layout=layout,
        update=Update(optimizer, loss_scale, clip_norm, layout, world),
        scheduler=build_scheduler(optimizer, settings, steps_per_epoch, total_steps),
        seed=settings.seed,
        world=world,
    )
