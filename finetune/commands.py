"""The Python API. Whatever can be checked without torch is checked before torch is imported."""

import logging
from typing import TYPE_CHECKING, Any

from finetune.config.load import load_settings, notices
from finetune.config.paths import check_paths
from finetune.tracking.console import start_logging
from finetune.tracking.folder import RunFolder

if TYPE_CHECKING:
    from finetune.run.run import Run

log = logging.getLogger(__name__)


def main(**settings: Any) -> dict[str, Any]:
    """Fine-tune as the command does, and return the results. The keywords are the command's flags."""
    return prepare(**settings).train()


def prepare(**settings: Any) -> "Run":
    """Build everything that `main` would, train nothing and write nothing. Call `train()` on the result."""
    start_logging()
    checked = load_settings(settings)
    check_paths(checked)
    folder = RunFolder(checked)
    folder.check()
    for notice in notices(checked):
        log.warning(notice)

    from finetune.run.assembly import assemble

    return assemble(checked, folder)
