"""Choosing the fastest execution that fits, and the settings that would fit if none does."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from peft import PeftConfig
from transformers import PretrainedConfig

from finetune.adapters.targets import lora_config_for
from finetune.config.flags import as_flags
from finetune.config.schema import Settings
from finetune.data.cache import cache_root
from finetune.forward.execution import Execution, suited_to, usual_execution
from finetune.forward.tiled_attention import LONGEST_KEPT
from finetune.memory.estimate import Estimator, Parts
from finetune.memory.shape import Shape, shape_of
from finetune.memory.workload import Load, Workload
from finetune.model.architectures import skeleton, splits_tokens
from finetune.model.precision import choose_precision
from finetune.parallel.world import World

_HEADROOM = 0.9
# Below this many tokens, matrix products lose more than recomputing the layers costs.
_SMALLEST_BUDGET = {"cpu": 256, "mps": 512, "cuda": 1024}
_LARGEST_BUDGET = 32768
_LARGEST_TILE = {"cpu": 1024, "mps": 2048, "cuda": 8192}
_MOST_PROCESSES, _MOST_FOR_A_ROW, _LONGEST_ROW = 1024, 64, 2**26
_MOST_ON_A_NODE = 8  # processes, which share its memory
# Compiling takes about a minute and saves some percent. The speeds are rough, and in FLOP/s: a thread's, or a GPU's.
_SECONDS_THAT_REPAY_COMPILING = 1200
_SPEED = {"cpu": 6e10, "cuda": 4e13}
_SPEED_UP_OF_16_BITS = 4


@dataclass(frozen=True)
class Fit:
    execution: Execution
    parts: Parts
    fits: bool
    on_host: int = 0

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
    host_capacity: float = math.inf  # for a process's offloaded activations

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
        host_capacity: float = math.inf,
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
            host_capacity,
        )

    def fit(self, settled: Execution | None = None) -> Fit:
        """The first execution that fits, or else the leanest. It keeps what a model was built with for `settled`."""
        for execution in self._executions(self._longest_of_a_rank):
            if settled:
                execution = replace(
                    execution, reduces_once=settled.reduces_once, offloads_embeddings=settled.offloads_embeddings
                )
            if fits := self._fits(execution, self._loads(execution)):
                break
        if fits:
            execution = self._using_the_room(execution if settled else self._reducing_once(execution))
        loads = self._loads(execution)
        fit = Fit(execution, self.estimator.peak(execution, loads), fits, self.estimator.on_host(execution, loads))
        return self._with_sampling(fit, settled) if self.workload.rollouts else fit

    def _with_sampling(self, of_update: Fit, settled: Execution | None) -> Fit:
        """As many sequences at once as fit. Whole weights go first: they spare FSDP a gathering for each token."""
        estimator, longest = self.estimator, self.workload.longest_rollout
        counts = [self.workload.rollouts_of_a_rank]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // 2))
        can_gather = estimator.settings.enable_fsdp and estimator.world.token_size > 1
        for gathered in [settled.samples_gathered] if settled else [True] * can_gather + [False]:
            for count in counts:
                execution = replace(of_update.execution, cached_tokens=count * longest, samples_gathered=gathered)
                parts = estimator.with_sampling(of_update.parts, execution, longest)
                fit = replace(of_update, execution=execution, parts=parts)
                if fit.peak <= max(_HEADROOM * self.capacity, of_update.peak):
                    return fit
        return replace(fit, fits=False)

    def can_answer(self, tokens: int) -> bool:
        """Generation takes a prompt whole, and caches every layer's keys."""
        fit = self.fit()
        execution = replace(fit.execution, cached_tokens=tokens, samples_gathered=False)
        parts = self.estimator.with_sampling(fit.parts, execution, tokens, is_padded=False)
        return sum(parts.values()) <= max(self.capacity, fit.peak)

    def remedies(self) -> list[dict[str, Any]]:
        """The least change that fits on these processes; and the fewest processes on which nothing else changes."""
        world, found = self.estimator.world, []
        sizes = [world.size * 2**power for power in range(1, 11) if world.size * 2**power <= _MOST_PROCESSES]
        on_more = [({"enable_fsdp": True}, size) for size in sizes if world.device.type == "cuda" and self._can_shard]
        split = self._context_splits() if self._has_long_rows else []
        for options in ([(changes, world.size) for changes in self._changes()], on_more, split):
            for changes, size in options:
                with suppress(ValueError):  # settings that training would refuse
                    if (fit := self._changed(changes, size).fit()).fits:
                        found.append(self._described(changes, size) | {"peak_memory_bytes": fit.peak})
                        break
        return found

    def _context_splits(self) -> list[tuple[dict[str, Any], int]]:
        """Ever more ranks for a row, each time with the fewest processes that it takes."""
        settings, world = self.estimator.settings, self.estimator.world
        if not self._splits_tokens or world.stages > 1 or settings.reads_prompts:
            return []
        sharded = {"enable_fsdp": True} if self._can_shard and settings.quantization != "8bit" else {}
        sizes = (world.context_size * 2**power for power in range(1, _MOST_FOR_A_ROW.bit_length()))
        return [
            ({"context_parallel": size, **sharded}, math.lcm(world.size, size * world.tensor_size))
            for size in sizes
            if size <= _MOST_FOR_A_ROW
        ]

    def _described(self, changes: dict[str, Any], processes: int) -> dict[str, Any]:
        settings = self.estimator.settings
        flags = {name: value for name, value in changes.items() if value != getattr(settings, name)}
        return {"flags": as_flags(flags), "world_size": processes}

    def longest_rows(self) -> list[dict[str, Any]]:
        """In this layout, and then in those that take longer ones. None where images or sampling decide."""
        if self.workload.pixel_values or self.workload.rollouts:
            return []
        found: list[dict[str, Any]] = []
        for changes, size in [({}, self.estimator.world.size), *self._context_splits()[:3]]:
            with suppress(ValueError):  # settings that training would refuse
                tokens, on_host = self._changed(changes, size)._longest_row()  # noqa: SLF001
                if not found or tokens > found[-1]["tokens"]:
                    found.append(self._described(changes, size) | {"tokens": tokens, "host_bytes": on_host})
        return found

    def _longest_row(self) -> tuple[int, int]:
        """The most tokens that fit in one row if all of them are targets, and the host memory that those take."""
        # A context that is longer than any in the data still gets all that the settings allow.
        *_, leanest = self._executions(math.inf)
        sizes = range(1, _LONGEST_ROW)

        def row(size: int) -> list[Load]:
            return [Load(size, size, size, size**2 // 2 * (size <= LONGEST_KEPT), size, 2)]

        def longest_with(execution: Execution) -> tuple[int, int]:
            size = bisect_right(sizes, False, key=lambda size: not self._fits(execution, row(size)))
            return size, self.estimator.on_host(execution, row(size)) if size else 0

        stays = replace(leanest, offloads_activations=self.estimator.settings.offload_activations == "true")
        return max(longest_with(stays), longest_with(leanest), key=itemgetter(0))

    def _loads(self, execution: Execution) -> list[Load]:
        return self.workload.loads(execution.token_budget * self.estimator.world.context_size, execution.least_saving)

    @property
    def _longest_of_a_rank(self) -> int:
        """The tokens of the largest micro-batch that no budget can cut."""
        return max(load.tokens for load in self.workload.loads(1, math.inf)) // self.estimator.world.context_size

    @property
    def _has_long_rows(self) -> bool:
        return self._longest_of_a_rank > _LARGEST_TILE[self.estimator.world.device.type]

    @property
    def _splits_tokens(self) -> bool:
        return self.estimator.takes_fast_path and splits_tokens(self.estimator.settings, self.config)

    def _peak(self, execution: Execution, loads: Sequence[Load]) -> int:
        return sum(self.estimator.peak(execution, loads).values())

    def _fits(self, execution: Execution, loads: Sequence[Load]) -> bool:
        has_host = self.estimator.on_host(execution, loads) <= _HEADROOM * self.host_capacity
        return has_host and self._peak(execution, loads) <= _HEADROOM * self.capacity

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

    def _executions(self, longest: float) -> Iterator[Execution]:
        """From the fastest to the leanest, within what the settings leave open. No budget cuts `longest` tokens."""
        settings, device = self.estimator.settings, self.estimator.world.device
        execution = suited_to(self.config, settings.context_length, usual_execution(settings, device))
        if not self.estimator.takes_fast_path:
            execution = replace(execution, token_budget=1, least_saving=math.inf, bucketed=False)
        elif settings.compile == "true" or (settings.compile == "auto" and self._repays_compiling()):
            execution = replace(execution, compile_cache=cache_root(settings.cache_dir) / "compiled")
        if settings.recomputation == "auto" and not self._sees_all:
            execution = replace(execution, checkpointed_part=1.0)
        # FSDP gathers the weights for each micro-batch, which soon costs more than recomputing does.
        gathers = settings.enable_fsdp and self.estimator.world.token_size > 1
        efficient = execution.token_budget if gathers else _SMALLEST_BUDGET[device.type]
        if self._budget_is_open and execution.tiles_layers:
            execution = replace(execution, token_budget=_LARGEST_TILE[device.type])
        elif self._budget_is_open:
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
        can_tile = settings.sequence_tiling != "false" and self._splits_tokens and execution.checkpointed_part == 1
        if can_tile and longest > execution.token_budget:
            execution = replace(execution, tiles_layers=True)
            yield from self._tile_sizes(execution, longest)
        if device.type == "cuda":  # other devices have no memory but the host's
            if settings.offload_activations == "auto" and execution.checkpointed_part:
                yield from self._tile_sizes(execution := replace(execution, offloads_activations=True), longest)
            if (
                settings.offload_embeddings == "auto"
                and self.estimator.shape.can_offload_ends
                and not settings.shards_model
            ):
                yield (execution := replace(execution, offloads_embeddings=True))
        if self._budget_is_open:
            yield replace(execution, token_budget=_SMALLEST_BUDGET[device.type] // 4)

    def _tile_sizes(self, smallest: Execution, longest: float) -> Iterator[Execution]:
        size = _LARGEST_TILE[self.estimator.world.device.type]
        while smallest.tiles_layers and self._budget_is_open and size > smallest.token_budget:
            if size < longest:
                yield replace(smallest, token_budget=size)
            size //= 2
        yield smallest

    def _reducing_once(self, execution: Execution) -> Execution:
        if not (self.estimator.settings.enable_fsdp and self.estimator.world.token_size > 1 and self._sees_all):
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
        ranks = self.estimator.world.context_size
        most = execution.token_budget * ranks if execution.tiles_layers else max(load.tokens for load in loads)
        sizes = range(ranks, most + ranks, ranks)  # so that a place in them counts a rank's tokens

        def limit(recomputed: int) -> int:
            lighter = replace(execution, checkpointed_part=recomputed / layers)
            return bisect_right(sizes, peak, key=lambda size: self._peak(lighter, [Load.heaviest(size, loads)]))

        limits = tuple(map(limit, range(layers)))
        execution = replace(execution, token_limits=limits)
        # If a long sample forced the budget down, the short ones still get all that needs no recomputation.
        can_grow = self._budget_is_open and not execution.tiles_layers
        while can_grow and 2 * execution.token_budget <= min(limits[0], _LARGEST_BUDGET):
            execution = replace(execution, token_budget=2 * execution.token_budget)
        return execution

    def _budget_for_device(self, execution: Execution) -> int:
        """On a GPU, the most of which a full micro-batch fits, even if the steps that were looked at fill none."""
        budget, loads = execution.token_budget, self._loads(execution)
        can_grow = self.estimator.world.device.type == "cuda" and self.estimator.shape.is_known
        while can_grow and budget < _LARGEST_BUDGET:
            if not self._fits(execution, [Load.heaviest(2 * budget * self.estimator.world.context_size, loads)]):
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
        changes |= {"sequence_tiling": "auto", "offload_activations": "auto", "offload_embeddings": "auto"}
        if settings.recomputation == "false" and settings.activation_checkpointing == "auto":
            changes["activation_checkpointing"] = "true"  # which overrides FSDP's own flag
        yield changes
        if self._can_shard and settings.quantization != "8bit" and world.token_size > 1:
            yield (changes := changes | {"enable_fsdp": True})
        if not settings.use_peft:
            yield changes | {"optimizer": "adamw_8bit"}
            yield changes | {"optimizer": "adamw_8bit", "model_dtype": "bf16"}
            yield (changes := changes | {"use_peft": True, "freeze_layers": False, "freeze_LLM_only": False})
        if world.tensor_size == 1:
            yield changes | {"quantization": "4bit"}

    def _changed(self, changes: dict[str, Any], processes: int) -> "Planner":
        before, shape = self.estimator, self.estimator.shape
        settings = Settings.model_validate(before.settings.model_dump(exclude_unset=True) | changes)
        if changes.keys() & {"use_peft", "quantization"}:
            model = skeleton(self.config, settings.trust_remote_code)
            shape = shape_of(settings, self.config, shape.lora or lora_config_for(model, settings.lora_config))
        precision = choose_precision(settings, before.world.device)
        world = replace(before.world, size=processes, context_size=settings.context_parallel)
        estimator = replace(before, settings=settings, shape=shape, precision=precision, world=world)
        now, then = (min(size, _MOST_ON_A_NODE) for size in (processes, before.world.size))
        return replace(self, estimator=estimator, host_capacity=self.host_capacity * then / now)
