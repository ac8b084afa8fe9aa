"""`finetune sweep`: successive halving over a grid. Each trial is an ordinary run, which is paused and resumed."""

import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.commands.kept import Kept
from finetune.commands.plan import make_plan
from finetune.commands.train import assemble
from finetune.config.flags import as_flags, flat_values
from finetune.config.load import by_full_name, changed, check_writable
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.config.training_settings import (
    CheckpointSettings,
    DistributedSettings,
    EvaluationSettings,
    OutputSettings,
)
from finetune.config.verb_settings import SweepSettings
from finetune.data.prompt_format import template_date
from finetune.errors import InputError, Stopped, TrainingError, first_line
from finetune.files import write_durably
from finetune.model.loading import hub_commit
from finetune.parallel.world import World, join_world
from finetune.runs.base_model import BaseRecord
from finetune.tracking.console import counted, muted
from finetune.tracking.folder import RunFolder
from finetune.tracking.records import EvalRecord
from finetune.tracking.report import FILE_NAME as REPORT
from finetune.tracking.report import write_report
from finetune.tracking.run_files import SWEEP, own_and_foreign, stored_run
from finetune.training.run import Run, advance, history_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# After each of these parts of their steps, the better half of the trials goes on.
_ROUNDS = (0.2, 0.4, 0.6)
_OF_THE_SWEEP = {*OutputSettings.model_fields, *CheckpointSettings.model_fields, *DistributedSettings.model_fields}
_OF_THE_SWEEP |= {"device", "run_validation", "best_metric", "eval_dataset", "holdout_size", "max_eval_step"}
_OF_THE_LOSS = {"objective", "margin", "distill_temperature", "distill_weight", "reward", "reward_weights"}

Trial = dict[str, Any]  # as in sweep.json


def sweep(
    options: SweepSettings, flags: Mapping[str, Any], checked: Callable[[dict[str, Any]], Settings]
) -> dict[str, Any]:
    """The content of sweep.json. The same command goes on where an earlier one ended."""
    points = _points(json.loads(options.grid))
    first = checked({**flags, **by_full_name(points[0])})
    with muted(logging.WARNING):  # their notices are the first one's
        settings = [checked({**flags, **by_full_name(point)}) for point in points]
    _check(first, by_full_name(points[0]))
    world = join_world(first.device, first.enable_fsdp, first)
    with ExitStack() as stack:
        folder = world.on_main(lambda: RunFolder(first).path)
        state = world.on_main(lambda: _opened(folder, points, first, options.prune, stack))
        settings = _pinned(settings, state, world)
        try:
            _Sweep(folder, state, settings, world).run()
        except Stopped:
            raise Stopped(f"Stopped. To go on, repeat the command with --output_dir {folder}") from None
    return state


def _points(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(
                f"In --grid, {name} has no list of values. Write it as in {json.dumps({name: [values or 1]})}."
            )
    if not grid:
        raise InputError('--grid is empty. Name the values to try, as in {"lr": [1e-4, 1e-3]}.')
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _check(settings: Settings, varied: Mapping[str, Any]) -> None:
    if not settings.run_validation:
        raise InputError("A sweep compares evaluations. Leave out --run_validation false.")
    if settings.push_to_hub:
        raise InputError("A sweep uploads nothing. Afterwards, give its folder to `finetune export --push_to_hub`.")
    if settings.resume_from_checkpoint not in (None, "auto") or settings.overwrite_output_dir:
        raise InputError("A sweep goes on by itself, and replaces nothing. Say which one only with --output_dir.")
    if fixed := varied.keys() & _OF_THE_SWEEP:
        raise InputError(f"--{min(fixed)} has to be the same in all trials. Give it as a flag, and not in --grid.")
    changing = _OF_THE_LOSS | ({"beta"} if settings.reads_preferences else set())
    if (unlike := varied.keys() & changing) and not settings.best_metric:
        raise InputError(f"With another --{min(unlike)}, the loss means something else. Compare by --best_metric.")
    if (splitting := varied.keys() & {"seed", "dataset"}) and not settings.eval_sources:
        raise InputError(f"With another --{min(splitting)}, other rows are held out. Give --eval_dataset.")


def _opened(
    folder: Path, points: list[dict[str, Any]], first: Settings, prunes: bool, stack: ExitStack
) -> dict[str, Any]:
    check_writable(folder, "output_dir")
    if any(own_and_foreign(folder)):
        raise InputError(f"{folder} holds a run or a model. Choose another --output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(folder / ".lock").acquire(blocking=False))
    except Timeout:
        raise InputError(f"Another sweep is writing to {folder}. Choose another --output_dir.") from None
    values = flat_values(first.model_dump(mode="json"))
    deciding = flags_with(Role.MODEL | Role.SOURCE | Role.SCORING | Role.UPDATE) | {*EvaluationSettings.model_fields}
    shared = {name: values[name] for name in sorted(deciding)} | {"prune": prunes}
    trials: list[Trial] = [
        {"settings": point, "steps": 0, "eval_loss": None, "state": "running", "rounds": []} for point in points
    ]
    state: dict[str, Any] = {"format_version": FORMAT_VERSION, "best": None, "trials": trials, "shared": shared}
    if (folder / SWEEP).exists():
        state = _stored(folder / SWEEP)
        others = [f"--{name}" for name, value in state["shared"].items() if shared.get(name, value) != value]
        if [trial["settings"] for trial in state["trials"]] != points or others:
            raise InputError(
                f"{folder} holds a sweep with another {', '.join(others) or '--grid'}. Choose another --output_dir."
            )
    for number, trial in enumerate(state["trials"], 1):
        trial["folder"] = str(folder / f"trial-{number}")
    return state | {"report": str(folder / REPORT)}


def _pinned(settings: list[Settings], state: dict[str, Any], world: World) -> list[Settings]:
    """A trial that starts later gets the same commit of the model, and the same date in its chat template."""
    date = state.setdefault("date", world.on_main(lambda: template_date(None, None)))
    commits: dict[tuple[str, str | None], str | None] = {}
    pinned = []
    for trial, own in zip(state["trials"], settings, strict=True):
        if "revision" not in trial and (own.model_name, own.revision) not in commits:
            commits[own.model_name, own.revision] = world.on_main(partial(hub_commit, own))
        commit = trial.setdefault("revision", commits.get((own.model_name, own.revision)))
        pinned.append(
            changed(own, {"template_date": own.template_date or date, **({"revision": commit} if commit else {})})
        )
    return pinned


def _stored(path: Path) -> dict[str, Any]:
    try:
        state = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Choose another --output_dir.") from error
    if state.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is not in format {FORMAT_VERSION}. Upgrade finetune, or choose another --output_dir.")
    return state


class _Sweep:
    def __init__(self, folder: Path, state: dict[str, Any], settings: list[Settings], world: World) -> None:
        self._folder, self._state, self._world, self._kept = folder, state, world, Kept(holds_models=True)
        self._trials: list[Trial] = state["trials"]
        self._settings = {trial["folder"]: own for trial, own in zip(self._trials, settings, strict=True)}
        self._has_spoken, self._target_counts = False, set[int]()

    def run(self) -> None:
        """The decisions follow from the recorded evaluations alone, so a resumed sweep makes them again."""
        self._check_inputs()
        self._save()
        going_on = list(self._trials)
        for number, part in enumerate(_ROUNDS if self._state["shared"]["prune"] else ()):
            if len(going_on) > 1:
                for trial in going_on:
                    if len(trial["rounds"]) == number:
                        self._train(trial, part)
                going_on = self._better_half(going_on, number)
        for trial in going_on:
            self._finish(trial)
        # If those fail late, the next best gets its turn.
        for trial in sorted(self._trials, key=lambda trial: (-len(trial["rounds"]), _rank(trial))):
            if not any(each["state"] == "finished" for each in self._trials) and trial["state"] == "stopped":
                self._finish(trial)
        finished = [trial for trial in self._trials if trial["state"] == "finished"]
        if not finished:
            raise TrainingError(f"Every trial failed. The first: {self._trials[0]['error']}")
        self._state["best"] = min(finished, key=_rank)["folder"]
        self._save()
        self._world.on_main(self._write_report)

    def _check_inputs(self) -> None:
        """A trial that is not trained further would never notice that they have changed."""
        for trial in (trial for trial in self._trials if trial["eval_loss"] is not None):
            if not (then := self._world.on_main(partial(stored_run, Path(trial["folder"])))):
                continue
            with muted(logging.ERROR):
                plan = make_plan(self._settings[trial["folder"]], self._world, None, self._kept)
            base = self._world.once_per_node(partial(BaseRecord.of, plan.settings, plan.encoder.tokenizer))
            now = [samples and samples.fingerprint() for samples in (plan.splits.train, plan.splits.evaluation)]
            has_weights = BaseRecord.model_validate(then["model"]).has_weights_of(base)
            if now != [then[role]["fingerprint"] for role in ("data", "evaluation")] or not has_weights:
                raise InputError(
                    f"The data or the model's weights have changed since {trial['folder']} was trained, so the trials "
                    "cannot be compared. Undo the change, or choose another --output_dir."
                )

    def _better_half(self, trials: list[Trial], number: int) -> list[Trial]:
        evaluated = [trial for trial in trials if len(trial["rounds"]) > number]
        ranked = sorted(evaluated, key=lambda trial: _rank(trial["rounds"][number]))
        better = ranked[: math.ceil(len(trials) / 2)]
        for trial in ranked[len(better) :]:
            if trial["state"] == "running":
                trial["state"] = "stopped"
                log.info(
                    f"Stopping {as_flags(trial['settings'])} after {counted(trial['steps'], 'step')}: it is behind."
                )
        return better

    def _finish(self, trial: Trial) -> None:
        if trial["state"] != "finished":
            self._train(trial, None)

    def _train(self, trial: Trial, part: float | None) -> None:
        """Up to that part of its steps, or to the end. A trial that failed is tried again by the next command."""
        goal = f"up to {part:.0%} of its steps" if part else "to the end"
        log.info(f"{Path(trial['folder']).name}, {as_flags(trial['settings'])}: {goal}.")
        own = {"output_dir": trial["folder"], "resume_from_checkpoint": "auto"}
        settings = changed(self._settings[trial["folder"]], own)
        with muted(logging.WARNING if self._has_spoken else logging.DEBUG):
            run, self._has_spoken = assemble(settings, RunFolder(settings), kept=self._kept), True
        self._check_comparable(run, trial)
        try:
            if part:
                found = _as_stored(advance(run, part))
                trial |= found | {"state": "running", "rounds": [*trial["rounds"], found]}
            else:
                results = run.train()
                final = _as_stored(history_of(run).evaluations[results["final_step"]])
                trial |= final | {"state": "finished", "steps": results["steps"]}
            trial.pop("error", None)
        except TrainingError as error:
            if self._world.size > 1 and error.__cause__:  # such as one rank's memory, of which the others know nothing
                raise
            log.warning(f"{as_flags(trial['settings'])} failed, and the sweep goes on without it. {error}")
            trial |= {"state": "failed", "eval_loss": None, "error": str(error)}
        self._save()

    def _check_comparable(self, run: Run, trial: Trial) -> None:
        if run.eval_dataloader is None:
            raise InputError("A sweep compares evaluations, and there are no rows to evaluate on. Give --eval_dataset.")
        settings, known = self._settings[trial["folder"]], len(self._target_counts)
        self._target_counts.add(run.eval_dataloader.dataset.target_count)
        if len(self._target_counts) > max(known, 1) and not (settings.best_metric or settings.reads_prompts):
            log.warning(
                f"With {as_flags(trial['settings'])}, the evaluation has other target tokens, so the losses cannot "
                "be compared. Compare by --best_metric."
            )

    def _save(self) -> None:
        self._world.on_main(partial(write_durably, self._folder / SWEEP, json.dumps(self._state, indent=2) + "\n"))

    def _write_report(self) -> None:
        ranked = sorted(self._trials, key=lambda trial: (trial["state"] != "finished", -trial["steps"], _rank(trial)))
        write_report([trial["folder"] for trial in ranked if stored_run(Path(trial["folder"]))], self._state["report"])


def _as_stored(record: EvalRecord) -> dict[str, Any]:
    score = {} if record.eval_score is None else {"eval_score": record.eval_score}
    return {"steps": record.step, "eval_loss": record.eval_loss, **score}


def _rank(found: Mapping[str, Any]) -> tuple[float, float]:
    loss = math.inf if found["eval_loss"] is None else found["eval_loss"]
    return EvalRecord(0, loss, eval_score=found.get("eval_score")).rank
