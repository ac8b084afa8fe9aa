"""`finetune train`: the plan, then the model, the forward and the loop. Bad input is refused before weights load."""

import gc
import json
import logging
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig

from finetune.build import BuiltModel
from finetune.commands.kept import Kept
from finetune.commands.plan import make_plan, untrained_tokens, with_trained_tokens
from finetune.commands.planned import Plan
from finetune.commands.risks import warn_of_risks
from finetune.commands.sizing import size_up
from finetune.commands.trainable import before_training, trainable
from finetune.config.load import changed, check_paths
from finetune.config.schema import Settings
from finetune.data.cache import cache_root
from finetune.data.loader import BatchLoader, MediaLoader
from finetune.data.overview import describe_part, describe_sources
from finetune.data.preparation import load_evaluation
from finetune.data.samples import Samples
from finetune.data.schedule import Schedule, filling_rows
from finetune.errors import InputError
from finetune.evaluation.answering import HeldOutAnswers
from finetune.evaluation.evaluator import Evaluator, HeldOutLoss, ObjectiveLoss, evaluated_steps
from finetune.evaluation.rewards import reward_as_loss
from finetune.export.hub import check_token
from finetune.forward.base import Forward
from finetune.forward.execution import Execution
from finetune.generation.generator import Generator, Room
from finetune.generation.rollouts import Rollouts
from finetune.model.precision import Precision
from finetune.objectives.base import Objective, Score, load_objective
from finetune.objectives.distill import Distillation
from finetune.objectives.grpo import Grpo
from finetune.objectives.preference import Preference
from finetune.objectives.scoring import SequenceScorer
from finetune.parallel.layout import Layout
from finetune.parallel.world import World, join_world
from finetune.runs.base_model import BaseRecord, check_starting_adapter
from finetune.runs.checkpoints import find_checkpoint
from finetune.runs.handed import as_files
from finetune.runs.other_models import weights_identity
from finetune.runs.resuming import check_same_run, continued, resume
from finetune.runs.saving import CheckpointWriter, TrainingState
from finetune.runs.sharing import check_shared
from finetune.tracking.folder import RunFolder
from finetune.tracking.records import History
from finetune.tracking.views import log_plan, log_sizes, log_source
from finetune.training.callbacks import Callback
from finetune.training.loop import Loop, Selection
from finetune.training.reference import ReferenceScores, StartingWeights, load_reference, of_rollouts
from finetune.training.run import Run
from finetune.training.step import TrainingStep, build_step
from finetune.training.teacher import LoadedTeacher
from finetune.weights.quantised import Quantised

log = logging.getLogger(__name__)


_LIBRARIES = ("finetune-llama", "torch", "transformers", "tokenizers", "peft", "bitsandbytes", "datasets", "numpy")


class Handed(NamedTuple):
    """What only Python can give."""

    model: Any = None
    tokenizer: Any = None
    callbacks: Sequence[Callback] = ()


def assemble(settings: Settings, folder: RunFolder, handed: Handed | None = None, kept: Kept | None = None) -> Run:
    gc.collect()  # an earlier run's model must be gone before this one's loads
    handed, kept = handed or Handed(), kept or Kept()
    world = join_world(settings.device, settings.enable_fsdp, settings).for_rows_of(settings.context_length)
    folder.path = world.on_main(lambda: folder.path)
    check_shared(folder.path, world)
    if settings.push_to_hub:
        world.on_main(partial(check_token, settings))
    if handed.model is not None or handed.tokenizer is not None:
        settings = changed(settings, world.on_main(partial(as_files, settings, *handed[:2], folder.path)))
    checkpoint = find_checkpoint(settings.resume_from_checkpoint, folder.path, world)
    plan = make_plan(settings, world, checkpoint, kept)
    settings, precision, encoder, cadence = plan.settings, plan.precision, plan.encoder, plan.cadence
    if world.is_main:
        log_plan(plan.describe())
    warn_of_risks(plan)
    base = world.once_per_node(lambda: BaseRecord.of(settings, encoder.tokenizer))
    world.on_main(lambda: check_starting_adapter(settings, base))
    scored = _scored_samples(plan)
    description = _described(plan, base, scored) | world.once_per_node(lambda: _describe_other_model(plan, base))
    plan = with_trained_tokens(plan, world.on_main(lambda: untrained_tokens(plan)) if settings.use_peft else ())
    check_same_run(settings, description, checkpoint, folder, world)
    execution, sizes = world.on_main(lambda: size_up(plan))
    log_sizes(sizes)

    objective = load_objective(settings)
    loader = _loader(plan, plan.splits.train, plan.train, settings.batch_size_training)
    eval_loader, held_out = _evaluation_loaders(plan, scored)
    score_reference = partial(_score_reference, plan, objective, description, loader, held_out)
    if settings.compares_reference and plan.other_model:  # it is gone before the trained model loads
        score_reference(partial(_other_reference, plan, execution))
        gc.collect()
    loaded = trainable(plan, execution, handed.model, kept)
    built, forward, sizes = loaded.built, loaded.forward, loaded.sizes or sizes
    plan.splits.prompt_format.apply(encoder.tokenizer, built.model.generation_config)
    if loaded.start:
        loaded.start.restore()
    if settings.compares_reference and not plan.other_model:  # before a checkpoint replaces the starting weights
        score_reference(lambda: SequenceScorer(forward, built.layout.runner, world))
    if isinstance(objective, Distillation) and plan.other_model:
        samples = plan.splits.train
        objective.teacher = LoadedTeacher(*plan.other_model, encoder.tokenizer, samples, precision.compute, world)
    generator = Generator(built.model, encoder.tokenizer, precision, world)
    if isinstance(objective, Grpo):  # as well before a checkpoint replaces the starting weights
        _connect_rollouts(objective, plan, generator, forward, execution)
    step = build_step(
        objective, forward, built.layout, precision, settings, cadence.steps_per_epoch, cadence.total_steps, world
    )
    state = TrainingState.of(built.model, built.layout, step.update.optimizer, step.update.loss_scale, world)
    history = resume(checkpoint, state, description, world) if checkpoint else History()
    step.advance_schedule(history.steps_done)

    description |= _describe_adapter(plan.adapter, built)
    description |= _describe_execution(built.layout, precision, forward, sizes, world)
    log.info(
        "Training {trained_parameters:,} of {parameters:,} parameters on {device}, {layout}: "
        "{weights} weights, {compute} compute, {path} path.".format(**description["execution"])
    )
    if checkpoint:
        selection = Selection(settings.early_stopping_patience, keeps_best=False)
        trains = history.steps_done < cadence.total_steps and not selection.ends_run(history)
        description = continued(description, checkpoint, settings, trains)
    evaluator_of = partial(_evaluator, plan, step, generator)
    evaluator = None if held_out is None else evaluator_of(held_out)
    if evaluator and kept.holds_models and not checkpoint:
        history = before_training(evaluator, settings, execution, kept)
    writer = CheckpointWriter(folder.path, state, description, settings.keep_checkpoints, world)
    if any(world.gather(bool(handed.callbacks))):  # the ranks without one have to take part in asking them
        handed = handed._replace(callbacks=handed.callbacks or [lambda _: None])
    # A CPU has finished anyway, and a callback has to see a step before the next begins.
    read_steps = 1 if world.device.type == "cpu" or handed.callbacks else settings.logging_steps
    return Run(
        settings=settings,
        built=built,
        encoder=encoder,
        prompt_format=plan.splits.prompt_format,
        loop=Loop(step, loader, evaluator.record if evaluator else None, writer, cadence, read_steps),
        history=history,
        generator=generator,
        evaluator=evaluator,
        eval_dataloader=eval_loader,
        folder=folder,
        description=description,
        evaluator_of=lambda dataset: evaluator_of(_loader_of(dataset, plan)),
        callbacks=handed.callbacks,
    )


def _evaluator(plan: Plan, step: TrainingStep, generator: Generator, loader: BatchLoader) -> Evaluator:
    steps, objective = evaluated_steps(loader, plan.settings), step.objective
    loss: HeldOutLoss = ObjectiveLoss(objective, step.forward, step.layout.runner, loader, steps, plan.world).loss
    if isinstance(objective, Grpo):
        loss = partial(reward_as_loss, objective.rollouts, loader, steps)
    return Evaluator(loss, HeldOutAnswers(plan.held_out_rows(loader.dataset), loader.media, generator))


def _loader_of(dataset: Any, plan: Plan) -> BatchLoader:
    """Of other rows to evaluate on."""
    if plan.settings.compares_reference:
        raise InputError("The reference has not scored these rows. Use finetune.load(folder).evaluate(dataset).")
    settings = changed(plan.settings, {"eval_dataset": dataset})
    check_paths(settings.model_copy(update={"dataset": dataset}))
    samples, parts = plan.world.once_per_node(lambda: load_evaluation(settings, plan.encoder))
    for part in parts:
        log_source(describe_part(part))
    batching = replace(
        plan.train.batching, rows_per_step=settings.val_batch_size * plan.world.data_size, drop_last=False, seed=None
    )
    return _loader(plan, samples, Schedule(samples.lengths, batching), settings.val_batch_size)


def _loader(plan: Plan, samples: Samples, schedule: Schedule, batch_size: int) -> BatchLoader:
    encoder, world = plan.encoder, plan.world
    load_media = MediaLoader(encoder.vision, plan.settings.recipe("custom_dataset")) if encoder.vision else None
    return BatchLoader(
        samples, schedule, batch_size, encoder.pad_token_id, world.data_rank, world.data_size, load_media
    )


def _evaluation_loaders(plan: Plan, scored: Samples | None) -> tuple[BatchLoader | None, BatchLoader | None]:
    """Of all evaluation samples, and of those that are evaluated."""
    if not (plan.splits.evaluation and plan.evaluation):
        return None, None
    size = plan.settings.val_batch_size
    whole = _loader(plan, plan.splits.evaluation, plan.evaluation, size)
    if scored is None:
        return whole, whole
    return whole, _loader(
        plan, scored, Schedule(scored.lengths, replace(plan.evaluation.batching, drop_last=False)), size
    )


def _score_reference(
    plan: Plan,
    objective: Objective,
    description: dict[str, Any],
    loader: BatchLoader,
    held_out: BatchLoader | None,
    new_scorer: Callable[[], Score],
) -> None:
    assert isinstance(objective, Preference)
    settings, cadence = plan.settings, plan.cadence
    # Later epochs have the same pairs, unless some were dropped. KTO's mismatched rows differ in each.
    repeats = settings.reads_pairs and not settings.drop_last
    steps = min(cadence.total_steps, cadence.steps_per_epoch) if repeats else cadence.total_steps
    works = [(loader, range(index, index + 1)) for index in range(steps)]
    works += [(held_out, evaluated_steps(held_out, settings))] if held_out is not None else []
    model = (
        description["reference"],
        str(plan.precision),
        plan.world.device.type,
        str(installed_version("transformers")),
    )
    scores = ReferenceScores(
        cache_root(settings.cache_dir), model, list(dict.fromkeys(each for each, _ in works)), plan.world
    )
    scores.complete(objective, works, new_scorer)
    objective.reference = scores.log_probs


def _other_reference(plan: Plan, execution: Execution) -> SequenceScorer:
    assert plan.other_model
    tokenizer, samples = plan.encoder.tokenizer, plan.splits.train
    return load_reference(*plan.other_model, tokenizer, samples, plan.precision, execution, plan.world)


def _connect_rollouts(
    objective: Grpo, plan: Plan, generator: Generator, forward: Forward, execution: Execution
) -> None:
    assert plan.rewards
    settings = plan.settings
    tokens, cadence = execution.cached_tokens, plan.cadence
    generator = replace(generator, room=Room(tokens, tokens, tokens // settings.num_generations))
    objective.rollouts = Rollouts(
        generator, plan.rewards, settings.max_new_tokens, cadence.total_steps, cadence.steps_per_epoch
    )
    if plan.other_model:
        objective.reference = of_rollouts(objective, _other_reference(plan, execution).forward, plan.world, None)
    elif settings.has_reference:
        objective.reference = of_rollouts(objective, forward, plan.world, StartingWeights(forward.model))


def _describe_other_model(plan: Plan, base: BaseRecord) -> dict[str, Any]:
    """A resumed run has to find the same."""
    role = "teacher" if plan.settings.objective == "distill" else "reference"
    if plan.other_model:
        other = plan.other_model[0]
        return {role: weights_identity(other, BaseRecord.of(other, plan.encoder.tokenizer))}
    return {role: weights_identity(plan.settings, base)} if plan.settings.has_reference else {}


def _scored_samples(plan: Plan) -> Samples | None:
    """Those that fill the packs of --max_eval_step, if that leaves any out."""
    settings, samples = plan.settings, plan.splits.evaluation
    if not (samples and plan.evaluation and settings.max_eval_step) or settings.row_style == "padding":
        return None
    rows = settings.max_eval_step * plan.evaluation.batching.rows_per_step
    scored = filling_rows(samples, rows, settings.row_style, settings.context_length, settings.seed)
    return scored if len(scored) < len(samples) else None


def _described(plan: Plan, base: BaseRecord, scored: Samples | None) -> dict[str, Any]:
    """The part of run.json that decides the result."""
    splits, evaluated = plan.splits, None
    if splits.evaluation and plan.evaluation:
        # Evaluation losses can be compared only while this stays the same.
        rows = plan.evaluation.rows_per_epoch
        limit = plan.settings.max_eval_step * plan.evaluation.batching.rows_per_step
        evaluated = {"fingerprint": splits.evaluation.fingerprint(), "rows": min(rows, limit or rows)}
        if plan.rewards:
            evaluated["rewards"] = [[each.name for each in plan.rewards.functions], list(plan.settings.reward_weights)]
        if plan.metrics.best_key:
            evaluated["best_metric"] = [plan.metrics.best_key, len(plan.held_out_rows(splits.evaluation).asked)]
        evaluated |= {"drawn": scored.fingerprint()} if scored else {}
    return {
        "settings": plan.settings.model_dump(mode="json"),
        "working_directory": str(Path.cwd()),  # which the settings' paths are relative to
        "data": {
            "fingerprint": splits.train.fingerprint(),
            "sources": describe_sources(splits),
            "prompt_format": splits.prompt_format.model_dump(mode="json"),
        },
        **({"auto": list(plan.choices)} if plan.choices else {}),
        **({"labels": plan.labels} if plan.labels else {}),
        "evaluation": evaluated,
        "model": base.model_dump(mode="json"),
        "plan": {
            "steps": plan.cadence.total_steps,
            "steps_per_epoch": plan.cadence.steps_per_epoch,
            "rows_per_step": plan.train.batching.rows_per_step,
        },
    }


def _describe_adapter(adapter: PeftConfig | None, built: BuiltModel) -> dict[str, Any]:
    """What an export needs in order to build the adapter of a checkpoint."""
    if adapter is None:
        return {}
    config = json.loads(json.dumps(adapter.to_dict(), default=sorted))
    return {"adapter": config, "needs_first_adapter": built.needs_first_adapter}


def _describe_execution(
    layout: Layout, precision: Precision, forward: Forward, planned: dict[str, Any], world: World
) -> dict[str, Any]:
    own = [weight for name, weight in forward.model.named_parameters() if name not in layout.borrowed]
    quantised = [layer for layer in forward.model.modules() if isinstance(layer, Quantised)]
    sizes = {weight: weight.numel() for weight in own} | {each.packed: each.packing.shape.numel() for each in quantised}
    counts = sum(sizes.values()), sum(size for weight, size in sizes.items() if weight.requires_grad)
    parameters, trained = map(sum, zip(*world.gather_over_stages(counts), strict=True))
    on_cuda = world.device.type == "cuda"
    return {
        "execution": {
            "device": world.device.type,
            "processes": world.size,
            "data_parallel": world.data_size,
            "layout": layout.name + f", with each row split over {world.context_size}" * (world.context_size > 1),
            **precision.describe(),
            "path": forward.name,
            "micro_batch_tokens": forward.token_budget,
            "checkpointed_layers": planned["execution"]["checkpointed_layers"],
            "compiled": forward.kernels.compiles,
            "estimated_peak_bytes": planned["peak_memory_bytes"],
            "parameters": parameters,
            "trained_parameters": trained,
        },
        "versions": {"python": platform.python_version(), **{name: installed_version(name) for name in _LIBRARIES}},
        "hardware": {
            "platform": platform.platform(),
            "processor": torch.cuda.get_device_name(world.device) if on_cuda else platform.machine(),
            "threads": torch.get_num_threads(),
        },
    }


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # an extra, or a checkout that was not installed
        return None
