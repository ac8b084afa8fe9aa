"""A plan's execution and its memory, as `train` uses them and `plan` shows them."""

import logging
import math
import os
from dataclasses import replace
from typing import Any

import torch

from finetune.build import choose_method
from finetune.commands.planned import Plan
from finetune.config.load import changed
from finetune.forward.execution import Execution, checkpointed_layers
from finetune.memory.capacity import capacity
from finetune.memory.fitting import Planner
from finetune.memory.shape import shape_of
from finetune.memory.vision_tower import most_pixel_values
from finetune.memory.workload import RolloutShape, Workload
from finetune.parallel.pipeline import passes_wanted
from finetune.parallel.world import PlannedWorld

log = logging.getLogger(__name__)

_LONG_PROMPT = 8192  # tokens


def planner_of(plan: Plan) -> Planner:
    settings, cadence, config, world = plan.settings, plan.cadence, plan.config, plan.world
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    available = settings.device_memory or capacity(world.device, on_node)
    is_elsewhere = isinstance(world, PlannedWorld) and (settings.device_memory or world.size > 1)
    on_host = math.inf if is_elsewhere else capacity(torch.device("cpu"), on_node)
    samples, vision = plan.splits.train, plan.encoder.vision
    pixel_values = most_pixel_values(samples, vision) if vision else 0
    rollouts = RolloutShape(settings.num_generations, settings.max_new_tokens) if settings.reads_prompts else None
    workload = Workload(samples, plan.train, world.data_size, passes_wanted(world.stages), pixel_values, rollouts)
    tokens = plan.train.epoch(0).tokens * cadence.total_steps // cadence.steps_per_epoch
    other = None
    if plan.other_model and not settings.compares_reference:
        other = shape_of(*plan.other_model, choose_method(*plan.other_model))
    return Planner.of(settings, config, plan.adapter, world, workload, tokens, available, other, on_host)


def answering_what_fits(plan: Plan) -> Plan:
    """A row that trains in tiles may be too long to be answered."""
    if not plan.splits.evaluation or plan.settings.reads_prompts:
        return plan
    rows = plan.held_out_rows(plan.splits.evaluation)
    long = (index for index in rows.asked if rows.samples.lengths[index] > _LONG_PROMPT)
    longest = max((len(rows.parts(index)[0]) for index in long), default=0)
    if not longest or plan.world.on_main(lambda: planner_of(plan).can_answer(longest + rows.max_new_tokens)):
        return plan
    problem = f"An evaluation prompt has {longest:,} tokens, and generating from it would not fit in memory."
    if plan.settings.best_metric:
        log.warning(f"{problem} Leave out --best_metric, or give an --eval_dataset with shorter prompts.")
        return plan
    log.warning(f"{problem} So only the loss is measured. For answers, give an --eval_dataset with shorter prompts.")
    return replace(plan, settings=changed(plan.settings, {"generation_samples": 0}))


def size_up(plan: Plan, settled: Execution | None = None) -> tuple[Execution, dict[str, Any]]:
    """The execution, and the keys that `plan --json` has about it. A model may already be built for `settled`."""
    settings, world, planner = plan.settings, plan.world, planner_of(plan)
    fit, layers = planner.fit(settled), len(planner.estimator.shape.layers)
    execution = fit.execution
    return execution, {
        "peak_memory_bytes": fit.peak,
        "memory": {
            "device": world.device.type,
            "world_size": world.size,
            "available_bytes": planner.capacity,
            "host_bytes": fit.on_host,
            "parts": fit.parts,
            "omits_images": False,
            "fits": fit.fits,
            "would_fit": [] if fit.fits else planner.remedies(),
        },
        "execution": {
            "trained_parameters": planner.estimator.shape.weights.trained,
            "parameters": planner.estimator.shape.parameters,
            "active_parameters": planner.estimator.shape.active_parameters,
            "sharded": settings.enable_fsdp or world.splits_model,
            "micro_batch_tokens": execution.token_budget,
            "layers": layers,
            "checkpointed_layers": checkpointed_layers(execution.checkpointed_part, layers),
            "sequence_tiling": execution.tiles_layers,
            "context_parallel": world.context_size,
            "offload_activations": execution.offloads_activations,
            "offload_embeddings": execution.offloads_embeddings,
            "reduces_once": execution.reduces_once,
            "cached_tokens": execution.cached_tokens,
            "samples_gathered": execution.samples_gathered,
            "compile": execution.compile_cache is not None,
            "shared_prefix_saving": planner.workload.shared_part(
                execution.token_budget * world.context_size, execution.least_saving
            ),
        },
    }
