"""Continuing a run: what may differ from before, and going back to its best checkpoint."""

import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.config.flags import FIELDS, as_typed, flat_values, nested_values
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.config.training_settings import DistributedSettings, ExecutionSettings
from finetune.data.formats.feedback import is_feedback
from finetune.data.formats.history import may_be_history
from finetune.data.formats.pairs import QUESTION, SUMMARY, VERBATIM
from finetune.errors import InputError, TrainingError, first_line
from finetune.files import flush, publish_folder
from finetune.parallel.world import World
from finetune.runs.base_model import BaseRecord
from finetune.runs.checkpoints import Checkpoint, DamagedCheckpoint, Manifest, read_history, verified
from finetune.runs.saving import TrainingState
from finetune.tracking.console import counted
from finetune.tracking.folder import RunFolder
from finetune.tracking.records import History
from finetune.tracking.run_files import checkpoint_path, is_checkpoint
from finetune.weights.reading import DcpReader

log = logging.getLogger(__name__)


_BATCH_FLAGS = ("batch_size_training", "gradient_accumulation_steps", "global_batch_size")
_UNREMARKABLE = ("resume_from_checkpoint", "output_dir", "overwrite_output_dir", "deepspeed", *_BATCH_FLAGS)
_OTHER_INPUTS = ("evaluation", "reference", "teacher")
_REMEDY = "Go back to that, or start a new run in another --output_dir."


def global_batch(settings: Settings, processes: int, checkpoint: Checkpoint | None) -> int:
    """The rows in a step. A resumed run keeps its own, however many data-parallel processes there are now."""
    asked = (
        settings.global_batch_size or settings.batch_size_training * settings.gradient_accumulation_steps * processes
    )
    if checkpoint is None:
        return asked
    saved = checkpoint.manifest.run
    rows: int = saved["plan"]["rows_per_step"]
    changes = _changes(saved, settings)
    changed_flags = " and ".join(changes[name] for name in _BATCH_FLAGS if name in changes)
    before = saved["execution"].get("data_parallel", saved["execution"]["processes"])
    same_processes = before == processes
    if asked != rows and changed_flags and same_processes:
        raise InputError(
            f"Cannot resume {checkpoint.path}: {changed_flags}, and a step must keep its {counted(rows, 'row')}. "
            "Go back to that. To need less memory, lower --micro_batch_tokens."
        )
    if asked != rows or changed_flags or not same_processes:
        log.info(
            f"The global batch stays {counted(rows, 'row')}. It was split over {before} "
            f"and is now split over {processes}: up to {counted(-(-rows // processes), 'row')} for each process."
        )
    return rows


def check_same_run(
    settings: Settings, inputs: Mapping[str, Any], checkpoint: Checkpoint | None, folder: RunFolder, world: World
) -> None:
    """All ranks, the checkpoint and the folder's own past have to be of one run."""
    own = inputs["data"]["fingerprint"], inputs["model"]["weights"], *map(inputs.get, _OTHER_INPUTS)
    if any(other != own for other in world.gather(own)):
        raise InputError("The nodes read different data or weights. Give all of them the same files.")
    if checkpoint is not None:
        _check_checkpoint(checkpoint, settings, inputs)
    else:
        world.on_main(folder.start_afresh)


def resume(checkpoint: Checkpoint, state: TrainingState, inputs: Mapping[str, Any], world: World) -> History:
    """Bring the weights and the optimizer to the checkpoint's step, and return what led there."""
    manifest = checkpoint.manifest
    world.on_each(lambda: state.restore(DcpReader(checkpoint.path), manifest.loss_scale))
    history = read_history(checkpoint.path, manifest)
    if manifest.run["evaluation"] != inputs["evaluation"]:
        log.warning("The evaluated rows have changed, so the earlier evaluations are dropped from the history.")
        return History(list(history.steps), history.steps_done)
    return history


def _check_checkpoint(checkpoint: Checkpoint, settings: Settings, inputs: Mapping[str, Any]) -> None:
    saved, step = checkpoint.manifest.run, checkpoint.manifest.step
    changes = _changes(saved, settings)
    if refusals := [change for name, change in changes.items() if name in flags_with(Role.FIXED)] or _other_inputs(
        saved, inputs
    ):
        raise InputError(f"Cannot resume {checkpoint.path}: {'; '.join(refusals)}. {_REMEDY}")
    steps = inputs["plan"]["steps"]
    if steps < step:
        raise InputError(
            f"Cannot resume {checkpoint.path}: it is at step {step}, and --num_epochs and --max_train_step now allow "
            f"{steps}. Raise them, or resume an earlier checkpoint."
        )
    log.info(f"Resuming from {checkpoint.path}, with {counted(steps - step, 'step')} to go.")


def continued(description: dict[str, Any], checkpoint: Checkpoint, settings: Settings, trains: bool) -> dict[str, Any]:
    """The run's description, which has to say what trained each step. `trains`: whether any is left."""
    saved, step = checkpoint.manifest.run, checkpoint.manifest.step
    changes = {name: change for name, change in _changes(saved, settings).items() if name not in _UNREMARKABLE}
    before, earlier = flat_values(saved["settings"]), saved.get("earlier_settings", [])
    of_updates = {name: before.get(name, FIELDS[name].default) for name in changes if name in flags_with(Role.UPDATE)}
    for name, change in changes.items():
        if trains or name not in of_updates:
            log.info(f"From here on, {change}.")
        else:
            log.warning(f"No step is left to train, so it has no effect that {change}. The record keeps what it was.")
    if not trains:
        of_steps = flags_with(Role.UPDATE) | {*ExecutionSettings.model_fields, *DistributedSettings.model_fields}
        kept = flat_values(description["settings"]) | {name: before[name] for name in before.keys() & of_steps}
        as_trained = saved.keys() & {"plan", "execution", "versions", "hardware", "adapter", "earlier_settings"}
        return description | {key: saved[key] for key in as_trained} | {"settings": nested_values(kept)}
    steps = description["plan"]["steps"]
    if steps != saved["plan"]["steps"] and settings.lr_scheduler in ("cosine", "linear"):
        log.info(f"The {settings.lr_scheduler} schedule now spans {steps:,} steps, so the learning rate jumps.")
    if of_updates:
        earlier = [*earlier, {"until_step": step, "settings": of_updates}]
    return description | ({"earlier_settings": earlier} if earlier else {})


def flags_to_read_as_before(run: Mapping[str, Any]) -> dict[str, Any]:
    """The first release passed over some keys that now change a row, and gave some prompts no cue."""
    settings, saved, sources = run["settings"], run["data"]["prompt_format"], run["data"].get("sources", ())
    notes = (note for source in sources for note in source["noted"])
    unread = [match[1] for note in notes if (match := re.match(r"with the key '(.*)' in a message", note))]
    unused = (column for source in sources for column in source["unused_columns"])
    unread += [column for column in unused if is_feedback(column) or may_be_history(column)]
    ignored = settings.get("ignore_columns", list(dict.fromkeys(unread)))
    flags: dict[str, Any] = {"ignore_columns": tuple(ignored)} if ignored else {}
    is_bare = saved["name"] == VERBATIM.name and settings.get("response_column") and "," not in settings["dataset"]
    if is_bare and (ask := saved["prompts"][0][1]) in (*SUMMARY.asks, *QUESTION.asks):
        flags["prompt_column"] = ask
    return flags


def _changes(saved: Mapping[str, Any], settings: Settings) -> dict[str, str]:
    before, now = flat_values(saved["settings"]), flat_values(settings.model_dump(mode="json"))
    changes = {}
    for name, value in now.items():
        was = before.get(name, FIELDS[name].default)
        if sorted(was or ()) != sorted(value) if isinstance(value, list) else was != value:
            changes[name] = f"--{name} is {as_typed(value)} (it was {as_typed(was)})"
    return changes


def _other_inputs(saved: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[str]:
    """Inputs are compared by content, so files may move."""
    was = saved["settings"]
    then, now = (BaseRecord.model_validate(run["model"]) for run in (saved, inputs))
    differences = []
    if saved["data"]["fingerprint"] != inputs["data"]["fingerprint"]:
        differences.append(
            f"the training samples differ from those of --dataset {was['dataset']} then "
            "(the file, the tokenizer or the hold-out has changed)"
        )
    if not then.has_weights_of(now):
        differences.append(f"the model's weights or config differ from those of --model_name {was['model_name']} then")
    differences += [
        f"the {role}'s weights differ from those then"
        for role in ("reference", "teacher")
        if role in saved and role in inputs and saved[role] != inputs[role]
    ]
    return differences


def bring_best_along(resumed: Path, folder: Path, history: History) -> None:
    """A run that goes on in another folder gets a copy of its best checkpoint so far."""
    best = history.best_step
    if best is None or (target := checkpoint_path(folder, best)).exists():
        return
    beside = checkpoint_path(resumed.resolve().parent if is_checkpoint(resumed) else resumed, best)
    source = next((path for path in (resumed, beside) if _is_past_of(history, path, best)), None)
    if source is None:
        return
    partial = target.with_name(f".{target.name}.partial")
    try:
        for file in shutil.copytree(source, partial).iterdir():
            flush(file)
        publish_folder(partial, target)
    except OSError as error:
        raise TrainingError(
            f"Cannot copy the best checkpoint, {source}, to {folder}: {first_line(error)}. "
            "Free some space, or resume in the run's own folder."
        ) from error
    log.info(f"Copied {source}, the best checkpoint so far, to {folder}.")


def return_to_best(folder: Path, history: History, state: TrainingState, world: World) -> int:
    """Give the model the weights of the best step that still has them, and return that step."""
    ranked = history.steps_from_best
    if not ranked:  # a lone row leaves none to hold out
        log.warning("Nothing was evaluated, so --final_model best takes the last step.")
        return history.steps_done
    for step in ranked[: ranked.index(history.steps_done)]:
        path = checkpoint_path(folder, step)
        if not world.on_main(path.exists):
            continue
        try:
            verified(path, world)
        except DamagedCheckpoint as damage:
            log.warning(f"Passing over {path}, which is damaged: {damage}.")
            continue
        world.on_each(lambda: state.restore_weights(DcpReader(path)))  # noqa: B023
        break
    else:
        step = history.steps_done
    if step != ranked[0]:
        log.warning(f"Step {ranked[0]} was the best, and has no checkpoint. Step {step} is the best that is left.")
    return step


def _is_past_of(history: History, checkpoint: Path, step: int) -> bool:
    """A checkpoint of that name may be of another run. The steps' timings tell them apart."""
    with suppress(DamagedCheckpoint, OSError, ValueError):
        return read_history(checkpoint, Manifest.read(checkpoint)).steps == history.steps[:step]
    return False
