"""What a run will train on and for how long, which needs no weights, and what about it deserves a warning."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from finetune.config.schema import Settings
from finetune.data.formats.pairs import as_template
from finetune.data.overview import describe_lengths, describe_repetition, describe_schedule, describe_sources
from finetune.data.preparation import Splits
from finetune.data.samples import Samples
from finetune.data.schedule import Batching, Schedule
from finetune.errors import InputError
from finetune.tracking.console import counted
from finetune.training.loop import Cadence

log = logging.getLogger(__name__)

_FEW_UPDATES = 20
_ROW_COUNTS = ("rows_read", "rows_used", "rows_skipped", "rows_truncated", "rows_held_out")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    splits: Splits
    train: Schedule
    evaluation: Schedule | None
    cadence: Cadence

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
            "run_validation": self.settings.run_validation,
            "evaluation": splits.evaluation
            and self.evaluation
            and describe_schedule(splits.evaluation, self.evaluation),
            "sources": sources,
        }


def make_plan(settings: Settings, splits: Splits, rows_per_step: int, data_ranks: int) -> Plan:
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
    return Plan(settings, splits, train, evaluation, cadence)


def warn_of_risks(plan: Plan, config: PretrainedConfig, has_chat_template: bool) -> None:
    settings, steps = plan.settings, plan.cadence.total_steps
    _warn_of_formats(plan, has_chat_template)
    longest = min(int(plan.splits.train.lengths.max()), settings.context_length)
    positions = getattr(config, "max_position_embeddings", longest)
    if longest > positions:
        log.warning(f"A sample has {longest:,} tokens and the model knows {positions:,}. Lower --context_length.")
    if settings.max_train_step > steps:
        log.warning(f"The epochs end before --max_train_step {settings.max_train_step}. Raise --num_epochs.")
    if settings.warmup_steps > steps:
        log.warning("The run ends before --warmup_steps, so the rate never reaches --lr.")
    if plan.train.batching.rows_per_step > plan.train.rows_per_epoch > settings.batch_size_training:
        log.info("A step has room for more rows than there are, so each epoch is one update.")
    if settings.batching_strategy == "packing" and steps < _FEW_UPDATES and not settings.max_train_step:
        log.warning("Packing leaves this little data few updates. For more, use --batching_strategy padding.")


def _warn_of_formats(plan: Plan, has_chat_template: bool) -> None:
    settings, saved = plan.settings, plan.splits.prompt_format
    formats = [found for part in plan.splits.train_parts for found in part.report.formats]
    if len({found.chat_template for found in formats} - {None}) > 1:
        log.warning(
            f"The sources are prompted in different ways, and the model is saved with that of {saved.name}. "
            "--as_chat puts them all into the chat template."
        )
    elif has_chat_template and saved.prompts and not saved.is_chat:
        log.warning(
            "The model has a chat template. These rows are trained without it, and the saved model gets their prompt "
            "in its place. For an instruct model, add --as_chat."
        )
    if settings.prompt_column and not (settings.prompt_template or saved.is_chat):
        log.info(
            "Nothing stands between a prompt and its answer. Unless the prompts end in a cue of their own, add "
            "--prompt_template '{prompt} Answer: ', or --as_chat for an instruct model."
        )
    if saved.is_chat and saved.prompts and (saved.prompts[-1][0] or saved.prompts[-1][2:] != ("",)):
        shape = as_template(saved.prompts[-1])
        log.info(f"The user's turn is {shape!r}. A server adds only the chat template, so send it all of that.")
    if (settings.as_chat or settings.chat_template) and not any(found.is_chat for found in formats):
        log.warning("--as_chat and --chat_template have no effect on raw text and on tokens.")
