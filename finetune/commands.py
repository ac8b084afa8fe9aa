"""The Python API. Whatever can be checked without torch is checked before torch is imported."""

import logging
from typing import TYPE_CHECKING, Any

from finetune.config.data_settings import PlanSettings
from finetune.config.load import load_settings, notices
from finetune.config.paths import check_paths
from finetune.config.schema import Settings
from finetune.tracking.console import start_logging
from finetune.tracking.folder import RunFolder

if TYPE_CHECKING:
    from finetune.run.run import Run

log = logging.getLogger(__name__)


def main(**settings: Any) -> dict[str, Any]:
    """Fine-tune as the command does, and return the results. The keywords are the command's flags."""
    return prepare(**settings).train()


def plan(options: PlanSettings, **settings: Any) -> dict[str, Any]:
    """What `main` would train on. No weights are loaded."""
    checked = _checked(settings)

    from finetune.run.inputs import preview

    return preview(checked, options)


def prepare(**settings: Any) -> "Run":
    """Build everything that `main` would, and train nothing. Call `train()` on the result."""
    checked = _checked(settings)
    folder = RunFolder(checked)
    folder.check()

    from finetune.run.assembly import assemble

    return assemble(checked, folder)


def _checked(given: dict[str, Any]) -> Settings:
    start_logging()
    settings = load_settings(given)
    check_paths(settings)
    for notice in notices(settings):
        log.warning(notice)
    return settings
