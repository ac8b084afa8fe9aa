"""`finetune export`. Whatever can be checked without torch is checked before torch is imported."""

import logging
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from finetune.config.dataset_names import expanded
from finetune.config.load import check_writable
from finetune.config.verb_settings import ExportSettings
from finetune.errors import InputError, TrainingError, first_line
from finetune.files import flush_files, move_files, publish_folder, remove_abandoned_staging, staging_in
from finetune.tracking.console import is_first_process, start_logging
from finetune.weights.rule_syntax import parse_rules

log = logging.getLogger(__name__)


def export_run(settings: ExportSettings) -> Path:
    """Write the export, and return its folder. Under a launcher, the first process does all the work."""
    start_logging()
    output = expanded(settings.output_dir)
    if not is_first_process():
        return output
    if not expanded(settings.checkpoint).is_dir():
        raise InputError(
            f"--checkpoint {settings.checkpoint} is not a folder. Give a run's folder, or one of its checkpoints."
        )
    # An existing folder may be a mount point or the working directory, so it is filled instead of replaced.
    check_writable(output, "output_dir")
    home = next(path for path in (output, *output.absolute().parents) if path.exists())
    remove_abandoned_staging(home)
    _check_output(output)
    rules = parse_rules(Path(settings.rules)) if settings.rules else []

    from finetune.export.formats import prepare_export
    from finetune.export.hub import files_in, open_repository, upload

    write = prepare_export(settings, rules)
    repository = settings.push_to_hub and open_repository(settings)
    try:
        with termination_raises("Stopped, and nothing was exported."), staging_in(home) as staging:
            write(staging)
            flush_files(staging)
            _check_output(output, ignoring=staging)
            if home == output:
                _fill(output, staging)
            else:
                output.parent.mkdir(parents=True, exist_ok=True)
                publish_folder(staging, output)
    except OSError as error:
        raise TrainingError(
            f"Cannot export to {output}: {first_line(error)}. If the disk is full, free some space and run again."
        ) from error
    if repository:
        retry = f"hf upload {repository} {shlex.quote(str(output))}"
        log.info(f"Uploaded to {upload(repository, files_in(output), retry)}.")
    return output


def _fill(output: Path, staging: Path) -> None:
    """With all of the files, or with none."""
    names = [path.name for path in staging.iterdir()]
    try:
        move_files(staging, output)
    except BaseException:
        for name in names:
            with suppress(OSError):
                (output / name).rename(staging / name)
        raise


@contextmanager
def termination_raises(message: str) -> Iterator[None]:
    """So that SIGTERM cleans up as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt(message)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_output(output: Path, ignoring: Path | None = None) -> None:
    if output.is_dir() and (taken := sorted(path.name for path in output.iterdir() if path != ignoring)):
        raise InputError(f"{output} is not empty ({taken[0]}). Choose another --output_dir, or empty that one.")
