"""Catching a mistyped path at once, before the slow imports."""

import difflib
from pathlib import Path

from finetune.config.schema import Settings
from finetune.errors import InputError

RECIPES = ("samsum_dataset", "demo_dataset")


def check_paths(settings: Settings) -> None:
    sources = {"dataset": settings.dataset, "eval_dataset": settings.eval_dataset}
    for flag, source in sources.items():
        if source is not None and source not in RECIPES and not Path(source).expanduser().is_file():
            raise InputError(
                f"--{flag} {source} is not a file.{_nearest(source, RECIPES)} "
                f"Give a CSV, JSON or JSONL file, or one of: {', '.join(RECIPES)}."
            )
    for flag, name in {"model_name": settings.model_name, "tokenizer_name": settings.tokenizer_name}.items():
        if name is None:
            continue
        path = Path(name).expanduser()
        cannot_be_hub_id = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.is_file()
        if cannot_be_hub_id and not path.is_dir():
            raise InputError(
                f"--{flag} {name} is not a folder.{_nearest(name)} Give a model's folder, or a Hub id (owner/name)."
            )
    resumed = None if settings.resume_from_checkpoint == "auto" else settings.resume_from_checkpoint
    for flag, name in {
        "resume_from_checkpoint": resumed,
        "fsdp_config.dcp_path": settings.fsdp_config.dcp_path,
    }.items():
        if name is not None and not Path(name).expanduser().is_dir():
            raise InputError(f"--{flag} {name} is not a folder.{_nearest(name)} Give a checkpoint's folder.")


def _nearest(typed: str, names: tuple[str, ...] = ()) -> str:
    path = Path(typed).expanduser()
    siblings = {sibling.name: str(sibling) for sibling in path.parent.glob("*") if sibling != path}
    nearest = difflib.get_close_matches(path.name, [*siblings, *names], n=1, cutoff=0.8)
    return f" Did you mean {siblings.get(nearest[0], nearest[0])}?" if nearest else ""
