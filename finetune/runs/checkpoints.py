"""What a checkpoint holds, and finding one that is whole."""

import hashlib
import json
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from finetune.config.dataset_names import expanded
from finetune.errors import InputError, first_line
from finetune.model.precision import SavedLossScale
from finetune.parallel.world import World
from finetune.tracking.folder import seen_in_time
from finetune.tracking.records import History, as_line, from_line
from finetune.tracking.run_files import checkpoints_in, is_checkpoint

log = logging.getLogger(__name__)


FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
TRAINER_STATE = "trainer_state.json"


class DamagedCheckpoint(InputError):
    pass


class FileEntry(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    run: dict[str, Any]  # as in run.json
    loss_scale: SavedLossScale
    answers_before: list[str]
    files: dict[str, FileEntry]

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        try:
            with _reading(checkpoint / MANIFEST):
                content = json.loads((checkpoint / MANIFEST).read_bytes())
            version = content["format_version"]
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise InputError(f"{checkpoint} has format {version}, from a newer finetune. Upgrade to resume it.")
            if content.pop("sha256") != _digest(content):
                raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
            return cls.model_validate(content)
        except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, ValidationError) as error:
            raise DamagedCheckpoint(f"{MANIFEST} is unreadable ({first_line(error)})") from error

    def to_json(self) -> str:
        content = self.model_dump(mode="json")
        return json.dumps({**content, "sha256": _digest(content)}, indent=2) + "\n"

    def verify(self, checkpoint: Path, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files."""
        for name, expected in sorted(self.files.items())[rank::ranks]:
            with _reading(checkpoint / name):
                found = FileEntry.of(checkpoint / name)
            if found.size != expected.size:
                raise DamagedCheckpoint(f"{name} has {found.size:,} bytes instead of {expected.size:,}")
            if found != expected:
                raise DamagedCheckpoint(f"{name} does not match its checksum")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A missing file is damage. Any other failure may pass, and must not cost a good checkpoint."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path.name} is missing") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the storage and its permissions.") from error


def trainer_state_json(history: History, total_steps: int, steps_per_epoch: int) -> str:
    """The history, as `transformers.TrainerState.load_from_json` reads it."""
    state = {
        "global_step": history.steps_done,
        "epoch": history.steps_done / steps_per_epoch,
        "max_steps": total_steps,
        "num_input_tokens_seen": sum(step.tokens for step in history.steps),
        "log_history": [as_line(record) for record in history.records],
    }
    return json.dumps(state) + "\n"


def read_history(checkpoint: Path, manifest: Manifest) -> History:
    history = History(answers_before=manifest.answers_before)
    for entry in json.loads((checkpoint / TRAINER_STATE).read_bytes())["log_history"]:
        history.record(from_line(entry))
    return history


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


def find_checkpoint(request: str | None, output_dir: Path, world: World) -> Checkpoint | None:
    """`request` is a checkpoint, a run's folder or `auto`. A folder gives its newest complete checkpoint."""
    if request is None:
        return None
    place = output_dir if request == "auto" else expanded(request)
    if request != "auto" and world.on_main(lambda: is_checkpoint(place)):
        try:
            return verified(place, world)
        except DamagedCheckpoint as damage:
            raise InputError(
                f"{place} is damaged: {damage}. Give the run's folder instead, to take its newest complete checkpoint."
            ) from damage
    for path in reversed(world.on_main(lambda: checkpoints_in(place)).values()):
        try:
            return verified(path, world)
        except DamagedCheckpoint as damage:
            log.warning(f"Passing over {path}, which is damaged: {damage}.")
    if request != "auto":
        raise InputError(f"{place} holds no complete checkpoint. Check the path, or train from the start.")
    log.info(f"{place} holds no complete checkpoint, so training starts afresh.")
    return None


def verified(path: Path, world: World) -> Checkpoint:
    manifest = world.on_main(lambda: Manifest.read(path))

    def verify_own_share() -> None:
        if not seen_in_time((path / MANIFEST).exists):  # or its files would pass for damaged
            raise InputError(
                f"Rank {world.rank} on the host {socket.gethostname()} does not see {path}. "
                "Put the checkpoint on shared storage, or copy it to the same path on every host."
            )
        manifest.verify(path, world.rank, world.size)

    world.on_each(verify_own_share)
    return Checkpoint(path, manifest)
