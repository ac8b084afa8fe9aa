"""A plan's model and forward, which runs that differ only in their updates share."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from finetune.build import BuiltModel, build_model, loads_whole
from finetune.commands.kept import Kept, values_of
from finetune.commands.planned import Plan
from finetune.commands.sizing import size_up
from finetune.config.answer_settings import SamplingSettings
from finetune.config.flags import FIELDS
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.config.training_settings import OptimisationSettings
from finetune.evaluation.evaluator import Evaluator
from finetune.forward.base import Forward
from finetune.forward.execution import Execution
from finetune.forward.flat import FlatForward
from finetune.forward.recomputation import checkpoint_activations
from finetune.forward.self_check import choose_forward
from finetune.model.architectures import transformer_of
from finetune.model.loading import load_model
from finetune.parallel.context import context_group
from finetune.tracking.records import History
from finetune.tracking.views import log_sizes
from finetune.training.reference import StartingWeights

_OF_THE_UPDATE = flags_with(Role.AFTER_START)
_NOT_OF_THE_MODEL = {*_OF_THE_UPDATE, *OptimisationSettings.model_fields, *SamplingSettings.model_fields} - {"seed"}


class Trainable(NamedTuple):
    built: BuiltModel
    forward: Forward
    sizes: dict[str, Any] | None  # if they are not those that were planned
    start: StartingWeights | None


def trainable(plan: Plan, execution: Execution, handed: Any, kept: Kept) -> Trainable:
    key = values_of(plan.settings, FIELDS.keys() - _NOT_OF_THE_MODEL), execution
    return kept.get("model", key, partial(_load, plan, execution, handed, kept))


def _load(plan: Plan, execution: Execution, handed: Any, kept: Kept) -> Trainable:
    settings, encoder, precision, world = plan.settings, plan.encoder, plan.precision, plan.world
    weights = None if handed is None else handed.state_dict()
    if kept.holds_models and settings.use_peft and loads_whole(settings, plan.config):  # for adapters of any shape
        key = values_of(settings, ["model_name", "revision"]), precision
        device = torch.device("cpu") if execution.offloads_embeddings else world.device
        weights = kept.get(
            "weights",
            (key, device),
            lambda: load_model(settings, plan.config, precision.weights).to(device).state_dict(),
        )
    torch.manual_seed(settings.seed)
    built = build_model(settings, plan.config, plan.adapter, encoder.tokenizer, precision, world, execution, weights)
    model, samples, length = built.model, plan.splits.train, settings.context_length
    forward = choose_forward(
        model, built.layout.module, precision, samples, length, execution, world, encoder.vision, context_group(world)
    )
    start = StartingWeights(model, "cpu") if kept.holds_models else None
    return Trainable(built, forward, _fit_to_fallback(plan, forward, execution), start)


def before_training(evaluator: Evaluator, settings: Settings, execution: Execution, kept: Kept) -> History:
    def evaluated() -> History:
        answers = evaluator.answers()
        return History([evaluator.record(0, lambda: None, answers)], answers_before=answers)

    return kept.get("untrained", (values_of(settings, FIELDS.keys() - _OF_THE_UPDATE), execution), evaluated).copy()


def _fit_to_fallback(plan: Plan, forward: Forward, planned: Execution) -> dict[str, Any] | None:
    """The memory was filled for the whole fast path. Without a part of it, the same micro-batches may not fit."""
    if isinstance(forward, FlatForward) and forward.execution.disabled != planned.disabled:
        changes: dict[str, Any] = {"disable_optimizations": tuple(forward.execution.disabled)}
        changes["share_prefixes"] = plan.settings.share_prefixes if forward.least_saving < math.inf else "false"
    elif forward.name == "stock" and plan.settings.fast_path:
        changes = {"fast_path": False}
    else:
        return None
    plan = replace(plan, settings=plan.settings.model_copy(update=changes))
    execution, sizes = plan.world.on_main(lambda: size_up(plan, planned))
    forward.token_budget = execution.token_budget
    if isinstance(forward, FlatForward):
        lean = {name: getattr(execution, name) for name in ("tiles_layers", "offloads_activations")}
        forward.execution = replace(forward.execution, **lean)
    if execution.checkpointed_part or planned.checkpointed_part:
        checkpoint_activations(transformer_of(forward.model), execution)
    if execution != replace(planned, disabled=execution.disabled, fast_path=execution.fast_path):
        log_sizes(sizes)
    return sizes
