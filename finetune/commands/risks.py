"""Warnings about a plan that can run, and may not do what was meant."""

import logging

from finetune.commands.planned import Plan
from finetune.data.formats.messages import IMAGE_COLUMNS
from finetune.data.formats.pairs import as_template
from finetune.data.prompt_format import PromptFormat
from finetune.model.architectures import is_multimodal
from finetune.model.rope import covering_factor, known_positions
from finetune.tracking.console import counted
from finetune.training.advice import few_updates

log = logging.getLogger(__name__)


def compare_prompts(before: PromptFormat, now: PromptFormat) -> None:
    is_alike = now.is_chat == before.is_chat and _fixed_texts(before) == _fixed_texts(now)
    # A plain prompt is saved as a chat template too.
    uses_saved = now.is_chat and now.chat_template == before.chat_template and not _fixed_texts(now)
    if not (is_alike or (uses_saved and not before.is_chat)):
        shapes = " or ".join(repr(as_template(prompt)) for prompt in before.prompts) or "its chat template"
        log.warning(
            f"The run that this one starts from prompted with {shapes}. These rows are prompted otherwise."
            + " Give that as --prompt_template, with your own column in the braces." * bool(before.prompts)
        )


def _fixed_texts(prompt_format: PromptFormat) -> str:
    return "".join(prompt_format.prompts[-1][::2]) if prompt_format.prompts else ""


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
    splits = filter(None, (plan.splits.train, plan.splits.evaluation))
    longest = min(max(int(samples.lengths.max()) for samples in splits), plan.settings.context_length)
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
        log.info(f"The user's turn is {shape!r}. Send all of that to a server other than `finetune serve`.")
    if settings.asks_for_chat and not any(found.is_chat for found in formats):
        log.warning("--as_chat, --chat_template and its arguments have no effect on raw text and on tokens.")
