"""How long a run will be, and what about it deserves a warning."""

import logging

from transformers import PretrainedConfig

from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader
from finetune.tracking.console import counted
from finetune.training.loop import Cadence

log = logging.getLogger(__name__)

_FEW_UPDATES = 20


def plan_cadence(settings: Settings, loader: BatchLoader) -> Cadence:
    per_epoch = loader.schedule.steps_per_epoch
    planned = per_epoch * settings.num_epochs
    total = min(planned, settings.max_train_step or planned)
    rows = loader.schedule.batching.rows_per_step
    log.info(f"{counted(total, 'step')} of up to {counted(rows, 'row')}, {per_epoch:,} to an epoch.")
    return Cadence(total, per_epoch, settings.eval_steps, settings.save_steps, save_each_epoch=settings.save_model)


def warn_of_risks(settings: Settings, config: PretrainedConfig, loader: BatchLoader, cadence: Cadence) -> None:
    longest = min(int(loader.dataset.lengths.max()), settings.context_length)
    positions = getattr(config, "max_position_embeddings", longest)
    if longest > positions:
        log.warning(f"A sample has {longest:,} tokens and the model knows {positions:,}. Lower --context_length.")
    if settings.max_train_step > cadence.total_steps:
        log.warning(f"The epochs end before --max_train_step {settings.max_train_step}. Raise --num_epochs.")
    if settings.warmup_steps > cadence.total_steps:
        log.warning("The run ends before --warmup_steps, so the rate never reaches --lr.")
    if settings.batching_strategy == "packing" and cadence.total_steps < _FEW_UPDATES and not settings.max_train_step:
        log.warning("Packing leaves this little data few updates. For more, use --batching_strategy padding.")
    if settings.weights_dtype == "bf16" and not settings.use_peft:
        log.warning("With bf16 weights, small updates round away. Keep them in fp32 if memory allows.")
