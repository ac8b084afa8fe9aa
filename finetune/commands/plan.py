"""`finetune plan`, which is also the first half of `train`: the data, the schedule and the memory, without weights."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.adapters.targets import with_targets_of
from finetune.adapters.token_rows import untrained_chat_tokens, with_token_rows
from finetune.build import check_layout, choose_method
from finetune.commands.auto import Chooser
from finetune.commands.kept import Kept, values_of
from finetune.commands.planned import Plan
from finetune.commands.risks import compare_prompts, warn_of_risks
from finetune.commands.sizing import answering_what_fits, planner_of, size_up
from finetune.config.answer_settings import RewardSettings
from finetune.config.data_settings import FormatSettings
from finetune.config.dataset_names import name_of
from finetune.config.flags import given_values
from finetune.config.load import changed, notices
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.config.verb_settings import PlanSettings
from finetune.data.formats.messages import IMAGE_COLUMNS
from finetune.data.overview import (
    describe_examples,
)
from finetune.data.peeking import Peek, peek
from finetune.data.preparation import Splits, load_splits
from finetune.data.prompt_format import template_date
from finetune.data.reading.rows import column_key
from finetune.data.samples import Samples
from finetune.data.schedule import Batching, Schedule
from finetune.data.tokenizing.encoder import Encoder
from finetune.data.tokenizing.vision import Vision
from finetune.errors import InputError
from finetune.evaluation.answering import labels_of
from finetune.generation.rollouts import try_rewards
from finetune.grading.metrics import Metrics
from finetune.grading.rewards import Rewards
from finetune.model.loading import has_weights_at_hand, hub_commit, load_config, tokenizer_and_vision
from finetune.model.precision import choose_precision, log_precision, with_resumed_precision
from finetune.parallel.world import PlannedWorld, World, pick_device
from finetune.runs.checkpoints import Checkpoint
from finetune.runs.other_models import checked_config, reference_settings, starting_from_a_run, teacher_settings
from finetune.runs.resuming import flags_to_read_as_before, global_batch
from finetune.tracking.console import counted, muted
from finetune.training.loop import Cadence

log = logging.getLogger(__name__)


_OF_SAMPLES = {
    *flags_with(Role.SOURCE),
    *FormatSettings.model_fields,
    *("model_name", "revision", "tokenizer_name", "add_tokens", "from_peft_checkpoint", "rope_scaling"),
    *("objective", "seed", "run_validation", "formatting_func", "custom_dataset.file"),
}


def preview(settings: Settings, options: PlanSettings) -> dict[str, Any]:
    """The plan of a run that starts afresh, on a machine that need not be this one."""
    processes = options.world_size or settings.tensor_parallel * settings.pipeline_parallel * settings.context_parallel
    fsdp = settings.fsdp_config
    is_by_node = fsdp.strategy == "HYBRID_SHARD" and not (fsdp.sharding_group_size or fsdp.replica_group_size)
    if settings.enable_fsdp and is_by_node and processes > 1:
        raise InputError(
            "HYBRID_SHARD shards within a node, whose size `plan` cannot know. "
            "Give a node's data-parallel processes as --fsdp_config.sharding_group_size."
        )
    device = _planned_device(settings, processes)
    world = PlannedWorld.of(0, processes, device, None, settings)
    plan = make_plan(settings, world, None)
    warn_of_risks(plan)
    can_tell = not _chat_tokens(plan) or has_weights_at_hand(plan.settings)
    untrained = sorted(untrained_tokens(plan)) if can_tell else []
    plan = with_trained_tokens(plan, untrained)
    tokens = {"untrained_tokens": plan.encoder.tokenizer.convert_ids_to_tokens(untrained) if can_tell else None}
    examples = (
        {"examples": describe_examples(plan.splits, plan.encoder.tokenizer, options.show, settings.reads_preferences)}
        if options.show
        else {}
    )
    return plan.describe() | size_up(plan)[1] | {"longest_rows": planner_of(plan).longest_rows()} | tokens | examples


def make_plan(settings: Settings, world: World, checkpoint: Checkpoint | None, kept: Kept | None = None) -> Plan:
    resumed, kept = checkpoint.manifest.run if checkpoint else {}, kept or Kept()
    chooser, found = Chooser(settings), None
    if "auto" in resumed:
        chooser.repeat(resumed["auto"])
    elif settings.auto:
        chooser.rows(found := world.on_main(lambda: peek(settings)))
    started, prompted_before = starting_from_a_run(chooser.settings)  # which depends on the objective
    chooser.take(_pinned(started, resumed, world))
    if found:
        _choose(chooser, found, world, kept)
    for notice in notices(chooser.settings) if settings.auto else ():  # which waited for the choices
        if any(name.startswith(notice.split()[0].removeprefix("--")) for name in given_values(settings)):
            log.warning(notice)
    plan = _planned(chooser.settings, world, checkpoint, kept)
    if prompted_before:
        compare_prompts(prompted_before, plan.splits.prompt_format)
    return answering_what_fits(replace(plan, choices=chooser.choices))


def _pinned(settings: Settings, resumed: Mapping[str, Any], world: World) -> Settings:
    """With a Hub model's commit as its revision. A resumed run keeps its own, wherever a branch has moved."""
    stored = resumed.get("settings", {})
    is_commit = re.fullmatch("[0-9a-f]{40}", settings.revision or "")
    if stored.get("revision") and stored["model_name"] == settings.model_name and not is_commit:
        return changed(settings, {"revision": stored["revision"]})
    commit = world.on_main(lambda: hub_commit(settings))
    return changed(settings, {"revision": commit}) if commit != settings.revision else settings


def _choose(chooser: Chooser, found: Peek, world: World, kept: Kept) -> None:
    def fits(settings: Settings) -> bool:
        with muted(logging.WARNING):
            plan = _planned(settings, world, None, kept)
            return bool(world.on_main(lambda: size_up(plan)[1]["memory"]["fits"]))

    config, date = (
        load_config(chooser.settings),
        world.on_main(lambda: template_date(chooser.settings.template_date, None)),
    )
    encoder = Encoder(tokenizer_and_vision(chooser.settings, config)[0], chooser.settings, date)
    chooser.prompting(found, config, encoder)
    splits, *_ = _prepared(chooser.settings, config, date, world, kept)
    chooser.steps(splits)
    chooser.metric(splits, encoder)
    chooser.method(splits, config, fits)


def _planned(settings: Settings, world: World, checkpoint: Checkpoint | None, kept: Kept) -> Plan:
    """The cheap steps come first, so that bad input is refused early."""
    rewards = None
    if settings.reads_prompts:
        rewards = kept.get("rewards", values_of(settings, RewardSettings.model_fields), partial(Rewards, settings))
    metrics = kept.get("metrics", values_of(settings, ["metric", "best_metric"]), partial(Metrics, settings))
    resumed = checkpoint.manifest.run if checkpoint else None
    as_before = flags_to_read_as_before(resumed) if resumed else {}
    settings = settings.model_copy(
        update={name: as_before[name] for name in as_before.keys() - settings.model_fields_set}
    )
    settings = with_resumed_precision(settings, resumed["execution"].get("compute") if resumed else None, world.device)
    precision = world.on_main(lambda: choose_precision(settings, world.device))
    log_precision(settings, precision, world.device)
    config = load_config(settings)
    check_layout(settings, config, world)
    adapter = choose_method(settings, config)
    if resumed and isinstance(adapter, LoraConfig) and not settings.from_peft_checkpoint:
        adapter = with_targets_of(resumed.get("adapter", {}), adapter, settings.lora_config)
    began = resumed["data"]["prompt_format"].get("date") if resumed else None
    date = world.on_main(lambda: template_date(settings.template_date, began))
    splits, tokenizer, vision = _prepared(settings, config, date, world, kept)
    schedules = _schedules(settings, splits, global_batch(settings, world.data_size, checkpoint), world.data_size)
    if settings.objective != "sft":
        _refuse_images(settings, splits)
    encoder, other = Encoder(tokenizer, settings, date, vision), _other_model(settings, tokenizer, world)
    trial = world.on_main(lambda: _tried(rewards, splits, tokenizer, schedules[2].total_steps)) if rewards else []
    labels = labels_of(splits.train, tokenizer, settings)
    plan = Plan(
        settings, world, config, precision, adapter, encoder, splits, *schedules, other, rewards, trial, metrics, labels
    )
    if splits.evaluation:
        world.on_main(plan.held_out_rows(splits.evaluation).try_metrics)
    return plan


def _prepared(
    settings: Settings, config: PretrainedConfig, date: str, world: World, kept: Kept
) -> tuple[Splits, PreTrainedTokenizerBase, Vision | None]:
    def prepare() -> tuple[Splits, PreTrainedTokenizerBase, Vision | None, Any]:
        prepared = _prepared_once_per_node(settings, config, date, world)
        return *prepared, prepared[1].chat_template

    key = values_of(settings, _OF_SAMPLES), settings.longest_row, settings.row_style, date
    splits, tokenizer, vision, own_template = kept.get("data", key, prepare)
    tokenizer.chat_template = own_template  # an earlier run has put its prompt there
    return splits, tokenizer, vision


def _tried(rewards: Rewards, splits: Splits, tokenizer: PreTrainedTokenizerBase, steps: int) -> list[dict[str, Any]]:
    """The evaluation's rows may have other columns."""
    return [try_rewards(rewards, each, tokenizer, steps) for each in (splits.train, splits.evaluation) if each][0]  # noqa: RUF015


def _refuse_images(settings: Settings, splits: Splits) -> None:
    unused = {column for part in splits.train_parts for column in part.report.unused_columns}
    ignored = set(map(column_key, settings.ignore_columns or ()))
    if images := (unused - ignored) & {name for name in IMAGE_COLUMNS if "image" in name}:
        raise InputError(
            f"--objective {settings.objective} does not train on images, and the data has the column {min(images)}. "
            f"To learn from the text alone, give --ignore_columns {min(images)}."
        )


def _other_model(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, world: World
) -> tuple[Settings, PretrainedConfig] | None:
    if settings.objective == "distill":
        teacher = teacher_settings(settings)
        return teacher, checked_config(teacher, "teacher_model", tokenizer)
    if not (settings.has_reference and settings.reference_model):
        return None
    reference = reference_settings(settings)
    config = checked_config(reference, "reference_model", tokenizer)
    check_layout(reference, config, world)
    return reference, config


def untrained_tokens(plan: Plan) -> set[int]:
    """This reads a few rows of the weights."""
    tokenizer = plan.encoder.tokenizer
    return untrained_chat_tokens(_chat_tokens(plan), plan.splits.prompt_format, tokenizer, plan.config, plan.settings)


def _chat_tokens(plan: Plan) -> set[int]:
    used = {token for part in plan.splits.train_parts for token in part.report.special_tokens}
    return used - ({plan.encoder.vision.token} if plan.encoder.vision else set())  # the image takes that one's place


def with_trained_tokens(plan: Plan, untrained: Collection[int]) -> Plan:
    """An adapter also trains the rows of the added tokens, and of these."""
    if plan.adapter is None:
        return plan
    return replace(
        plan, adapter=with_token_rows(plan.adapter, untrained, plan.encoder.tokenizer, plan.config, plan.settings)
    )


def _schedules(
    settings: Settings, splits: Splits, rows_per_step: int, data_ranks: int
) -> tuple[Schedule, Schedule | None, Cadence]:
    def schedule(name: str, samples: Samples, rows: int, seed: int | None) -> Schedule:
        batching = Batching(settings.row_style, settings.context_length, rows, settings.drop_last, seed)
        made = Schedule(samples.lengths, batching)
        if not made.steps_per_epoch:
            raise InputError(
                f"--drop_last leaves no {name} data: it does not fill {counted(rows, 'row')}. "
                "Leave out --drop_last, or lower the batch size or --context_length."
            )
        return made

    train = schedule("training", splits.train, rows_per_step, settings.seed)
    eval_rows = settings.val_batch_size * data_ranks
    evaluation = schedule("evaluation", splits.evaluation, eval_rows, None) if splits.evaluation else None
    planned = train.steps_per_epoch * settings.num_epochs
    total = min(planned, settings.max_train_step or planned)
    cadence = Cadence(
        total, train.steps_per_epoch, settings.eval_steps, settings.save_steps, save_each_epoch=settings.save_model
    )
    return train, evaluation, cadence


def _planned_device(settings: Settings, processes: int) -> torch.device:
    if settings.device != "auto":
        return torch.device(settings.device)
    return (
        torch.device("cuda") if settings.device_memory else pick_device("auto", processes > 1 or settings.enable_fsdp)
    )


def _prepared_once_per_node(
    settings: Settings, config: PretrainedConfig, date: str, world: World
) -> tuple[Splits, PreTrainedTokenizerBase, Vision | None]:
    tokenizer, vision = tokenizer_and_vision(settings, config)
    # The user's function may change the tokenizer, and only the rank that calls it would know.
    sent = [tokenizer] * ("custom_dataset" in map(name_of, (*settings.sources, *settings.eval_sources)))
    splits, altered = world.once_per_node(lambda: (load_splits(settings, tokenizer, date, vision), sent))
    tokenizer = altered[0] if altered else tokenizer
    if vision:
        vision.processor.tokenizer = tokenizer
        vision.processor.chat_template = splits.prompt_format.chat_template or vision.processor.chat_template
    return splits, tokenizer, vision
