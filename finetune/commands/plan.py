"""`finetune plan`, which is also the first half of `train`: the data, the schedule and the memory, without weights."""

import logging
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.adapters.targets import with_targets_of
from finetune.adapters.token_rows import untrained_chat_tokens, with_token_rows
from finetune.build import check_layout, choose_method
from finetune.commands.auto import Chooser
from finetune.commands.kept import Kept, values_of
from finetune.config.answer_settings import RewardSettings
from finetune.config.data_settings import FormatSettings
from finetune.config.dataset_names import name_of
from finetune.config.flags import given_values
from finetune.config.load import changed, notices
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.config.verb_settings import PlanSettings
from finetune.data.formats.messages import IMAGE_COLUMNS
from finetune.data.formats.pairs import as_template
from finetune.data.overview import (
    describe_examples,
    describe_lengths,
    describe_preferences,
    describe_repetition,
    describe_schedule,
    describe_sources,
)
from finetune.data.peeking import Peek, peek
from finetune.data.preparation import Splits, load_splits
from finetune.data.prompt_format import PromptFormat, template_date
from finetune.data.reading.rows import column_key
from finetune.data.samples import Samples
from finetune.data.schedule import Batching, Schedule
from finetune.data.tokenizing.encoder import Encoder
from finetune.data.tokenizing.vision import Vision
from finetune.errors import InputError
from finetune.evaluation.answering import HeldOutRows, labels_of
from finetune.forward.execution import Execution, checkpointed_layers
from finetune.generation.rollouts import try_rewards
from finetune.grading.metrics import Metrics
from finetune.grading.rewards import Rewards
from finetune.memory.capacity import capacity
from finetune.memory.fitting import Planner
from finetune.memory.shape import shape_of
from finetune.memory.vision_tower import most_pixel_values
from finetune.memory.workload import RolloutShape, Workload
from finetune.model.architectures import is_multimodal
from finetune.model.loading import has_weights_at_hand, hub_commit, load_config, tokenizer_and_vision
from finetune.model.precision import Precision, choose_precision, log_precision, with_resumed_precision
from finetune.model.rope import covering_factor, known_positions
from finetune.parallel.pipeline import passes_wanted
from finetune.parallel.world import PlannedWorld, World, pick_device
from finetune.runs.checkpoints import Checkpoint
from finetune.runs.other_models import checked_config, reference_settings, starting_from_a_run, teacher_settings
from finetune.runs.resuming import flags_to_read_as_before, global_batch
from finetune.tracking.console import counted, muted
from finetune.training.advice import few_updates
from finetune.training.loop import Cadence

log = logging.getLogger(__name__)


_OF_SAMPLES = {
    *flags_with(Role.SOURCE),
    *FormatSettings.model_fields,
    *("model_name", "revision", "tokenizer_name", "add_tokens", "from_peft_checkpoint", "rope_scaling"),
    *("objective", "seed", "run_validation", "formatting_func", "custom_dataset.file"),
}
_ROW_COUNTS = ("rows_read", "rows_used", "rows_skipped", "rows_truncated", "rows_held_out")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    world: World
    config: PretrainedConfig
    precision: Precision
    adapter: PeftConfig | None
    encoder: Encoder
    splits: Splits
    train: Schedule
    evaluation: Schedule | None
    cadence: Cadence
    other_model: tuple[Settings, PretrainedConfig] | None  # --reference_model, or the teacher
    rewards: Rewards | None
    reward_trial: list[dict[str, Any]]
    metrics: Metrics
    labels: list[str]
    choices: Sequence[dict[str, Any]] = ()  # of --auto

    def held_out_rows(self, samples: Samples) -> HeldOutRows:
        return HeldOutRows(samples, self.encoder.tokenizer, self.settings, self.metrics, self.labels)

    def describe(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        splits, sources = self.splits, describe_sources(self.splits, most_places=None)
        return {
            **{key: sum(source[key] for source in sources if source["role"] == "train") for key in _ROW_COUNTS},
            **describe_schedule(splits.train, self.train),
            "steps": self.cadence.total_steps,
            "steps_per_epoch": self.cadence.steps_per_epoch,
            "rows_per_step": self.train.batching.rows_per_step,
            "lengths": describe_lengths(splits.train),
            **describe_repetition(splits),
            **({"preferences": describe_preferences(splits.train)} if self.settings.reads_preferences else {}),
            **(
                {"reward_trial": self.reward_trial, "num_generations": self.settings.num_generations}
                if self.rewards
                else {}
            ),
            "run_validation": self.settings.run_validation,
            "evaluation": splits.evaluation
            and self.evaluation
            and describe_schedule(splits.evaluation, self.evaluation),
            "sources": sources,
            **({"auto": self.choices} if self.choices else {}),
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
    return plan.describe() | size_up(plan)[1] | {"longest_rows": _planner(plan).longest_rows()} | tokens | examples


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
        _compare_prompts(prompted_before, plan.splits.prompt_format)
    return replace(plan, choices=chooser.choices)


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


def _compare_prompts(before: PromptFormat, now: PromptFormat) -> None:
    is_alike = now.is_chat == before.is_chat and _fixed_texts(before) == _fixed_texts(now)
    # A plain prompt is saved as a chat template too.
    uses_saved = now.is_chat and now.chat_template == before.chat_template and not _fixed_texts(now)
    if not (is_alike or (uses_saved and not before.is_chat)):
        shapes = " or ".join(repr(as_template(prompt)) for prompt in before.prompts) or "its chat template"
        log.warning(
            f"The run that this one starts from prompted with {shapes}. These rows are prompted otherwise."
            + " Give that as --prompt_template, with your own column in the braces." * bool(before.prompts)
        )


def _refuse_images(settings: Settings, splits: Splits) -> None:
    unused = {column for part in splits.train_parts for column in part.report.unused_columns}
    ignored = set(map(column_key, settings.ignore_columns or ()))
    if images := (unused - ignored) & {name for name in IMAGE_COLUMNS if "image" in name}:
        raise InputError(
            f"--objective {settings.objective} does not train on images, and the data has the column {min(images)}. "
            f"To learn from the text alone, give --ignore_columns {min(images)}."
        )


def _fixed_texts(prompt_format: PromptFormat) -> str:
    return "".join(prompt_format.prompts[-1][::2]) if prompt_format.prompts else ""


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


def warn_of_risks(plan: Plan) -> None:
    settings, steps = plan.settings, plan.cadence.total_steps
    _warn_of_formats(plan)
    unused = {column for part in plan.splits.train_parts for column in part.report.unused_columns}
    if is_multimodal(plan.config) and not plan.encoder.vision and (images := unused.intersection(IMAGE_COLUMNS)):
        log.warning(f"Only this model's language part trains, on text, so it never sees the column {min(images)}.")
    _warn_of_positions(plan)
    if settings.max_train_step > steps:
        log.warning(f"The epochs end before --max_train_step {settings.max_train_step}. Raise --num_epochs.")
    if settings.warmup_steps > steps:
        log.warning("The run ends before --warmup_steps, so the rate never reaches --lr.")
    if plan.train.batching.rows_per_step > plan.train.rows_per_epoch > settings.batch_size_training:
        log.info("A step has room for more rows than there are, so each epoch is one update.")
    if remark := few_updates(settings, steps):
        log.warning(f"This run will make only {remark}")
    if settings.global_batch_size and settings.global_batch_size < plan.world.data_size:
        log.warning(
            f"A step has {counted(settings.global_batch_size, 'row')}, so processes idle. Raise --global_batch_size."
        )


def _warn_of_positions(plan: Plan) -> None:
    longest = min(int(plan.splits.train.lengths.max()), plan.settings.context_length)
    if longest > (positions := known_positions(plan.config) or longest):
        factor = covering_factor(plan.config, longest)
        remedy = f"Give --rope_scaling {factor}, or lower" if factor else "Lower"
        log.warning(f"A sample has {longest:,} tokens and the model knows {positions:,}. {remedy} --context_length.")
    if plan.other_model and longest > (positions := known_positions(plan.other_model[1]) or longest):
        name = plan.other_model[0].model_name
        log.warning(f"A sample has {longest:,} tokens and {name} knows {positions:,}. Lower --context_length.")


def _warn_of_formats(plan: Plan) -> None:
    settings, saved = plan.settings, plan.splits.prompt_format
    formats = [found for part in plan.splits.train_parts for found in part.report.formats]
    if len({found.chat_template for found in formats} - {None}) > 1:
        log.warning(
            f"The sources are prompted in different ways, and the model is saved with that of {saved.name}. "
            "--as_chat puts them all into the chat template."
        )
    elif (
        plan.encoder.tokenizer.chat_template not in (None, "", saved.chat_template)
        and saved.prompts
        and not saved.is_chat
    ):
        log.warning(
            "The model has a chat template. These rows are trained without it, and the saved model gets their prompt "
            "in its place. For an instruct model, add --as_chat."
        )
    if saved.is_chat and saved.prompts and (saved.prompts[-1][0] or saved.prompts[-1][2:] != ("",)):
        shape = as_template(saved.prompts[-1])
        log.info(f"The user's turn is {shape!r}. A server adds only the chat template, so send it all of that.")
    if settings.asks_for_chat and not any(found.is_chat for found in formats):
        log.warning("--as_chat, --chat_template and its arguments have no effect on raw text and on tokens.")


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


def _planner(plan: Plan) -> Planner:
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


def size_up(plan: Plan, settled: Execution | None = None) -> tuple[Execution, dict[str, Any]]:
    """The execution, and the keys that `plan --json` has about it. A model may already be built for `settled`."""
    settings, world, planner = plan.settings, plan.world, _planner(plan)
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
