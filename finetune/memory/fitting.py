"""Choosing the fastest execution that fits, and the settings that would fit if none does."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import PretrainedConfig

from finetune.adapters.targets import lora_config_for
from finetune.config.flags import as_flags
from finetune.config.schema import Settings
from finetune.data.cache import cache_root
from finetune.errors import InputError
from finetune.forward.execution import Execution, suited_to, usual_execution
from finetune.memory.estimate import Estimator, Parts
from finetune.memory.shape import Shape, shape_of
from finetune.memory.workload import Load, Workload
from finetune.model.architectures import skeleton
from finetune.model.precision import choose_precision
from finetune.parallel.world import World

_HEADROOM = 0.9
# Below this many tokens, matrix products lose more than recomputing the layers costs.
_SMALLEST_BUDGET = {"cpu": 256, "mps": 512, "cuda": 1024}
_LARGEST_BUDGET = 32768
_MOST_PROCESSES = 1024
# Compiling takes about a minute and saves some percent. The speeds are rough, and in FLOP/s: a thread's, or a GPU's.
_SECONDS_THAT_REPAY_COMPILING = 1200
_SPEED = {"cpu": 6e10, "cuda": 4e13}
_SPEED_UP_OF_16_BITS = 4


@dataclass(frozen=True)
class Fit:
    execution: Execution
    parts: Parts
    fits: bool

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Planner:
    estimator: Estimator
    config: PretrainedConfig
    workload: Workload
    tokens: int  # of the whole run
    capacity: int

    @classmethod
    def of(
        cls,
        settings: Settings,
        config: PretrainedConfig,
        adapter: PeftConfig | None,
        world: World,
        workload: Workload,
        tokens: int,
        capacity: int,
        other: Shape | None = None,
    ) -> "Planner":
        """`other` is the model that stays in memory beside the trained one: a teacher, or a reference."""
        shape, precision = shape_of(settings, config, adapter), choose_precision(settings, world.device)
        teacher, reference = (None, other) if settings.reads_prompts else (other, None)
        return cls(
            Estimator(settings, shape, precision, world, workload.pixel_values, teacher, reference),
            config,
            workload,
            tokens,
            capacity,
        )

    def fit(self, settled: Execution | None = None) -> Fit:
        """The first execution that fits, or else the leanest. It keeps what a model was built with for `settled`."""
        for execution in self._executions():
            if settled:
                execution = replace(
                    execution, reduces_once=settled.reduces_once, offloads_embeddings=settled.offloads_embeddings
                )
            if fits := self._fits(execution, self._loads(execution)):
                break
        if fits:
            execution = self._using_the_room(execution if settled else self._reducing_once(execution))
        fit = Fit(execution, self.estimator.peak(execution, self._loads(execution)), fits)
        return self._with_sampling(fit, settled) if self.workload.rollouts else fit

    def _with_sampling(self, of_update: Fit, settled: Execution | None) -> Fit:
        """As many sequences at once as fit. Whole weights go first: they spare FSDP a gathering for each token."""
        estimator, longest = self.estimator, self.workload.longest_rollout
        counts = [self.workload.rollouts_of_a_rank]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // 2))
        can_gather = estimator.settings.enable_fsdp and estimator.world.data_size > 1
        for gathered in [settled.samples_gathered] if settled else [True] * can_gather + [False]:
            for count in counts:
                execution = replace(of_update.execution, cached_tokens=count * longest, samples_gathered=gathered)
                fit = Fit(execution, estimator.with_sampling(of_update.parts, execution, longest), of_update.fits)
                if fit.peak <= max(_HEADROOM * self.capacity, of_update.peak):
                    return fit
        return replace(fit, fits=False)

    def remedies(self) -> list[dict[str, Any]]:
        """The least change that fits on these processes; and the fewest processes on which nothing else changes."""
        world, found = self.estimator.world, []
        sizes = [world.size * 2**power for power in range(1, 11) if world.size * 2**power <= _MOST_PROCESSES]
        on_more = [({"enable_fsdp": True}, size) for size in sizes if world.device.type == "cuda" and self._can_shard]
        for options in ([(changes, world.size) for changes in self._changes()], on_more):
            for changes, size in options:
                with suppress(ValueError):  # settings that training would refuse
                    if (fit := self._with(changes, size).fit()).fits:
                        flags = {name: value for name, value in changes.items() if value != self._value(name)}
                        found.append({"flags": as_flags(flags), "world_size": size, "peak_memory_bytes": fit.peak})
                        break
        return found

    def _loads(self, execution: Execution) -> list[Load]:
        return self.workload.loads(execution.token_budget, execution.least_saving)

    def _peak(self, execution: Execution, loads: Sequence[Load]) -> int:
        return sum(self.estimator.peak(execution, loads).values())

    def _fits(self, execution: Execution, loads: Sequence[Load]) -> bool:
        return self._peak(execution, loads) <= _HEADROOM * self.capacity

    @property
    def _budget_is_open(self) -> bool:
        return self.estimator.takes_fast_path and not self.estimator.settings.micro_batch_tokens

    @property
    def _sees_all(self) -> bool:
        """Unknown parts may take more than the estimate knows, and FSDP's ranks cannot start a step over."""
        return self.estimator.shape.is_known or not self.estimator.settings.enable_fsdp

    @property
    def _can_shard(self) -> bool:
        return not self.estimator.settings.use_peft or self.estimator.shape.lora is not None

    def _executions(self) -> Iterator[Execution]:
        """From the fastest to the leanest, within what the settings leave open."""
        settings, device = self.estimator.settings, self.estimator.world.device
        execution = suited_to(self.config, settings.context_length, usual_execution(settings, device))
        if not self.estimator.takes_fast_path:
            execution = replace(execution, token_budget=1, least_saving=math.inf, bucketed=False)
        elif settings.compile == "true" or (settings.compile == "auto" and self._repays_compiling()):
            execution = replace(execution, compile_cache=cache_root(settings.cache_dir) / "compiled")
        if settings.recomputation == "auto" and not self._sees_all:
            execution = replace(execution, checkpointed_part=1.0)
        # FSDP gathers the weights for each micro-batch, which soon costs more than recomputing does.
        gathers = settings.enable_fsdp and self.estimator.world.data_size > 1
        efficient = execution.token_budget if gathers else _SMALLEST_BUDGET[device.type]
        if self._budget_is_open:
            budget = max(self._budget_for_device(execution), self._budget_for_prefixes(execution))
            execution = replace(execution, token_budget=budget)
        yield execution
        while self._budget_is_open and execution.token_budget > efficient:
            yield (execution := replace(execution, token_budget=execution.token_budget // 2))
        if settings.recomputation == "auto" and self._sees_all:
            layers = len(self.estimator.shape.layers)
            for count in range(1, layers + 1):
                yield (execution := replace(execution, checkpointed_part=count / layers))
        while self._budget_is_open and execution.token_budget > _SMALLEST_BUDGET[device.type]:
            yield (execution := replace(execution, token_budget=execution.token_budget // 2))
        if device.type == "cuda":  # other devices have no memory but the host's
            if settings.offload_activations == "auto" and execution.checkpointed_part:
                yield (execution := replace(execution, offloads_activations=True))
            if (
                settings.offload_embeddings == "auto"
                and self.estimator.shape.can_offload_ends
                and not settings.shards_model
            ):
                yield (execution := replace(execution, offloads_embeddings=True))
        if self._budget_is_open:
            yield replace(execution, token_budget=_SMALLEST_BUDGET[device.type] // 4)

    def _reducing_once(self, execution: Execution) -> Execution:
        if not (self.estimator.settings.enable_fsdp and self.estimator.world.data_size > 1 and self._sees_all):
            return execution
        deferring = replace(execution, reduces_once=True)
        in_turn = [Load.heaviest(each.tokens, [each]) for each in self._loads(execution)]
        return deferring if self._fits(deferring, in_turn) else execution

    def _using_the_room(self, execution: Execution) -> Execution:
        """What the largest micro-batch needs, smaller ones may not."""
        settings, loads = self.estimator.settings, self._loads(execution)
        if settings.recomputation != "auto" or not execution.checkpointed_part or not self.estimator.shape.is_known:
            return execution
        layers, peak = len(self.estimator.shape.layers), self._peak(execution, loads)
        sizes = range(1, max(load.tokens for load in loads) + 1)

        def limit(recomputed: int) -> int:
            lighter = replace(execution, checkpointed_part=recomputed / layers)
            return bisect_right(sizes, peak, key=lambda size: self._peak(lighter, [Load.heaviest(size, loads)]))

        limits = tuple(map(limit, range(layers)))
        execution = replace(execution, token_limits=limits)
        # If a long sample forced the budget down, the short ones still get all that needs no recomputation.
        while self._budget_is_open and 2 * execution.token_budget <= min(limits[0], _LARGEST_BUDGET):
            execution = replace(execution, token_budget=2 * execution.token_budget)
        return execution

    def _budget_for_device(self, execution: Execution) -> int:
        """On a GPU, the most of which a full micro-batch fits, even if the steps that were looked at fill none."""
        budget, loads = execution.token_budget, self._loads(execution)
        can_grow = self.estimator.world.device.type == "cuda" and self.estimator.shape.is_known
        while can_grow and budget < _LARGEST_BUDGET:
            if not self._fits(execution, [Load.heaviest(2 * budget, loads)]):
                break
            budget *= 2
        return budget

    def _budget_for_prefixes(self, execution: Execution) -> int:
        """A long prefix needs room for several continuations beside it."""
        budgets = [execution.token_budget * factor for factor in (1, 2, 4, 8)]
        computed = [1 - self.workload.shared_part(budget, execution.least_saving) for budget in budgets]
        return next(budget for budget, part in zip(budgets, computed, strict=True) if part <= 1.2 * min(computed))

    def _repays_compiling(self) -> bool:
        estimator, world = self.estimator, self.estimator.world
        if world.device.type not in _SPEED:
            return False
        speed = _SPEED[world.device.type] * (torch.get_num_threads() if world.device.type == "cpu" else 1)
        speed *= _SPEED_UP_OF_16_BITS if estimator.precision.compute != torch.float32 else 1
        weights, active = estimator.shape.weights, estimator.shape.active_parameters / estimator.shape.parameters
        per_token = 4 * (weights.frozen + 2 * weights.packed_bytes) + 6 * weights.trained
        return per_token * active * self.tokens / (speed * world.size) > _SECONDS_THAT_REPAY_COMPILING

    def _changes(self) -> Iterator[dict[str, Any]]:
        """Those that leave the result as it is come first."""
        settings, world = self.estimator.settings, self.estimator.world
        changes: dict[str, Any] = {"micro_batch_tokens": 0, "activation_checkpointing": "auto"}
        changes |= {"offload_activations": "auto", "offload_embeddings": "auto"}
        if settings.recomputation == "false" and settings.activation_checkpointing == "auto":
            changes["activation_checkpointing"] = "true"  # which overrides FSDP's own flag
        yield changes
        if self._can_shard and settings.quantization != "8bit" and world.data_size > 1:
            yield (changes := changes | {"enable_fsdp": True})
        if not settings.use_peft:
            yield changes | {"optimizer": "adamw_8bit"}
            yield changes | {"optimizer": "adamw_8bit", "model_dtype": "bf16"}
            yield (changes := changes | {"use_peft": True, "freeze_layers": False, "freeze_LLM_only": False})
        if world.tensor_size == 1:
            yield changes | {"quantization": "4bit"}

    def _value(self, name: str) -> Any:
        return getattr(self.estimator.settings, name)

    def _with(self, changes: dict[str, Any], processes: int) -> "Planner":
        before, shape = self.estimator, self.estimator.shape
        settings = Settings.model_validate(before.settings.model_dump(exclude_unset=True) | changes)
        if changes.keys() & {"use_peft", "quantization"}:
            model = skeleton(self.config, settings.trust_remote_code)
            shape = shape_of(settings, self.config, shape.lora or lora_config_for(model, settings.lora_config))
        precision = choose_precision(settings, before.world.device)
        world = replace(before.world, size=processes)
        estimator = replace(before, settings=settings, shape=shape, precision=precision, world=world)
        return replace(self, estimator=estimator)


_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def capacity(device: torch.device, processes_on_node: int) -> int:
    """What the machine has for one process, and not what is free just now, so that a resumed run chooses the same."""
    if device.type != "cpu" and not getattr(torch, device.type).is_available():
        raise InputError(f"This machine has no {device.type} device to ask for its memory. Give --device_memory.")
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_container_limits()]) // processes_on_node


def _container_limits() -> Iterator[int]:
    """Of this process's control group and of those above it, in versions 2 and 1."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no such file, or `max`
                    yield int((root / folder / name).read_text())
