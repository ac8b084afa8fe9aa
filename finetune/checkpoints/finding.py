"""From `--resume_from_checkpoint` to a checkpoint that is known to be whole."""

import logging
from dataclasses import dataclass
from pathlib import Path

from finetune.checkpoints.manifest import DamagedCheckpoint, Manifest
from finetune.config.sources import expanded
from finetune.errors import InputError
from finetune.parallel.world import World
from finetune.tracking.folder import checkpoints_in, is_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


def find_checkpoint(request: str | None, output_dir: Path, world: World) -> Checkpoint | None:
    """`request` is a checkpoint, a run's folder or `auto`. A folder gives its newest complete checkpoint."""
    if request is None:
        return None
    place = output_dir if request == "auto" else expanded(request)
    if request != "auto" and is_checkpoint(place):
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
    world.on_each(lambda: manifest.verify(path, world.rank, world.size))
    return Checkpoint(path, manifest)
