"""What to tell someone whose run is unlikely to teach much, or has not."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from finetune.config.schema import Settings
from finetune.tracking.console import counted

log = logging.getLogger(__name__)

_FEW_UPDATES = 20
_HARDLY_LOWER = 0.95


def few_updates(settings: Settings, steps: int) -> str | None:
    """Their number and the remedy, unless the user asked for so few."""
    if steps >= _FEW_UPDATES or settings.max_train_step == steps:
        return None
    remedy = "Add --auto, which chooses the batch, the epochs and the rate for this data."
    if settings.auto:
        remedy = "Add rows, or raise --num_epochs."
    elif settings.row_style != "padding":
        remedy = f"Packing puts many samples into each. {remedy} Or use --batching_strategy padding."
    return f"{counted(steps, 'update')}, and a model needs dozens to learn a task. {remedy}"


def advise(settings: Settings, planned_steps: int, results: Mapping[str, Any]) -> None:
    before = results.get("before", {})
    if results["steps"] == planned_steps and (remark := few_updates(settings, planned_steps)):
        log.warning(f"This run made only {remark}")
    if "eval_reward" in before:
        if results["eval_reward"] <= before["eval_reward"]:
            log.warning("The held-out reward has not risen. completions.jsonl shows what the rewards favour.")
    elif results.get("eval_loss", 0) > before.get("eval_loss", math.inf):
        log.warning("The evaluation loss is higher than before training. Try a lower --lr or fewer --num_epochs.")
    elif results.get("eval_loss", 0) > _HARDLY_LOWER * before.get("eval_loss", math.inf):
        remedy = "Give it more rows, or compare rates with `finetune sweep`."
        if not settings.auto:
            remedy = "Try --auto, in place of your own rate, batch and epochs."
        log.info(f"The evaluation loss hardly fell. {remedy}")
