"""What a run will train on, and for how long. No weights are needed for any of it."""

from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.checkpoints.finding import Checkpoint
from finetune.config.schema import Settings
from finetune.data.encoding import Encoder
from finetune.data.formats import SUMMARY_FORMAT
from finetune.data.loader import BatchLoader
from finetune.data.preparation import build_loaders, load_splits
from finetune.data.prompt_format import PromptFormat, as_chat_template
from finetune.model.loading import load_tokenizer, model_fingerprint
from finetune.parallel.world import World
from finetune.run.planning import plan_cadence, warn_of_risks
from finetune.run.resuming import global_batch
from finetune.training.loop import Cadence


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerBase
    prompt_format: PromptFormat
    train_loader: BatchLoader
    eval_loader: BatchLoader | None
    cadence: Cadence
    description: dict[str, Any]  # the part of run.json that decides the result


def load_inputs(settings: Settings, config: PretrainedConfig, checkpoint: Checkpoint | None, world: World) -> Inputs:
    tokenizer = load_tokenizer(settings)
    encoder = Encoder(tokenizer, SUMMARY_FORMAT)
    splits = world.once_per_node(lambda: load_splits(settings, encoder))
    rows_per_step = global_batch(settings, world.data_size, checkpoint)
    train, evaluation = build_loaders(
        splits, settings, rows_per_step, encoder.pad_token_id, world.data_rank, world.data_size
    )
    cadence = plan_cadence(settings, train)
    warn_of_risks(settings, config, train, cadence)
    prompts = ((SUMMARY_FORMAT.instruction, "dialogue", SUMMARY_FORMAT.cue),)
    prompt_format = PromptFormat(
        name="dialogue/summary",
        prompts=prompts,
        chat_template=as_chat_template(prompts, tokenizer.bos_token is not None),
        stop_tokens=(tokenizer.eos_token_id,),
    )
    description = {
        "settings": settings.model_dump(mode="json"),
        "data": {**splits.describe(), "prompt_format": prompt_format.model_dump(mode="json")},
        "evaluation": _evaluated(evaluation, settings.max_eval_step) if evaluation else None,
        "model": {"fingerprint": world.once_per_node(lambda: model_fingerprint(settings))},
        "plan": {
            "steps": cadence.total_steps,
            "steps_per_epoch": cadence.steps_per_epoch,
            "rows_per_step": rows_per_step,
        },
    }
    return Inputs(tokenizer, prompt_format, train, evaluation, cadence, description)


def _evaluated(loader: BatchLoader, max_batches: int) -> dict[str, Any]:
    """Evaluation losses can be compared only while this stays the same."""
    rows = loader.schedule.rows_per_epoch
    limit = max_batches * loader.schedule.batching.rows_per_step
    return {"fingerprint": loader.dataset.fingerprint(), "rows": min(rows, limit or rows)}
