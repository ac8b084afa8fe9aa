"""Writing a model's files out of sight, so that they appear whole or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.tracking.durable import flush

_MAKES_LOADABLE = ("config.json", "adapter_config.json", "model.gguf")


@contextmanager
def staging_in(parent: Path) -> Iterator[Path]:
    """A hidden folder, of which nothing is left afterwards."""
    staging = parent / f".saving-{secrets.token_hex(4)}"
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def flush_files(staging: Path) -> None:
    for path in staging.rglob("*"):
        flush(path)


def move_files(staging: Path, folder: Path) -> None:
    """The file that makes a folder loadable goes first and arrives last, so half of a model never loads."""
    staged = sorted(staging.iterdir(), key=lambda path: path.name in _MAKES_LOADABLE)
    # A resumed run replaces its earlier model, whose shards may have other names.
    for stale in [
        folder / staged[-1].name,
        *folder.glob("model.safetensors"),
        *folder.glob("model.safetensors.index.json"),
        *folder.glob("model-*-of-*.safetensors"),
    ]:
        stale.unlink(missing_ok=True)
    for path in staged:
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
    flush(folder)
