"""report.html: one run or several on a page that needs no other file, no network and no script."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from finetune.config.dataset_names import expanded
from finetune.config.flags import FIELDS, as_flags, as_typed, flat_values
from finetune.errors import InputError, first_line
from finetune.files import write_durably
from finetune.tracking.console import printable
from finetune.tracking.folder import FORMAT_VERSION
from finetune.tracking.records import history_digest
from finetune.tracking.run_files import COMPLETIONS, SWEEP, lines_in
from finetune.tracking.views import interval_text, shown_scores, source_lines

_ANSWERS_SHOWN, _STEPS_SHOWN = 30, 12


FILE_NAME = "report.html"

_MARK = '<meta name="generator" content="finetune">'
_NAME_THE_FOLDER = ("output_dir", "dist_checkpoint_root_folder", "dist_checkpoint_folder")
_NOT_REPEATED = (
    *_NAME_THE_FOLDER,
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "deepspeed",
    "auto",
    "push_to_hub",
)


LEFT, RIGHT, TOP, BOTTOM = 52, 384, 10, 192
_FRAME = {"WIDTH": 400, "HEIGHT": 220, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}

_POINTS = 160
_DOTTED = 40


@dataclass(frozen=True)
class RunRecords:
    name: str
    description: dict[str, Any]  # run.json
    steps: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    final: dict[str, Any]  # eval_metrics.json
    comparison: dict[str, Any]  # the newest result of `finetune evaluate`
    answers: list[dict[str, Any]]
    completions: dict[int, list[dict[str, Any]]]  # of a few steps


def read_run(folder: Path, name: str) -> RunRecords:
    try:
        description = dict(json.loads((folder / "run.json").read_bytes()))
    except FileNotFoundError:
        raise InputError(f"{folder} has no run.json. Give the --output_dir of a run.") from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {folder / 'run.json'}: {first_line(error)}. Use an intact copy.") from error
    if description.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder / 'run.json'} is not in format {FORMAT_VERSION}. Upgrade finetune to read it.")
    records = list(lines_in(folder / "metrics.jsonl"))
    found = [(_object(path), path.parent) for path in folder.glob("evaluations/*/evaluation.json")]
    current = [(scores, place) for scores, place in found if scores and _is_current(scores, description, records)]
    comparison, place = max(current, key=lambda each: (each[0].get("time", ""), each[1].name), default=({}, folder))
    source = place if comparison.get("generated") else folder
    answers = [row for row in lines_in(source / "predictions.jsonl") if "after" in row][:_ANSWERS_SHOWN]
    return RunRecords(
        name=name,
        description=description,
        steps=[record for record in records if "learning_rate" in record],
        evaluations=[record for record in records if "eval_loss" in record],
        final=_object(folder / "eval_metrics.json"),
        comparison=comparison,
        answers=answers,
        completions=_of_a_few_steps(lines_in(folder / COMPLETIONS)),
    )


def _of_a_few_steps(lines: Iterator[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
    """The last comes first. The others are evenly spaced, back to the first."""
    by_step = {step: list(own) for step, own in itertools.groupby(lines, lambda line: line.get("step", 0))}
    steps = sorted(by_step, reverse=True)
    spaced = (round(at * (len(steps) - 1) / (_STEPS_SHOWN - 1)) for at in range(_STEPS_SHOWN) if steps)
    return {steps[at]: by_step[steps[at]] for at in spaced}


def _is_current(scores: dict[str, Any], run: dict[str, Any], records: list[dict[str, Any]]) -> bool:
    """An evaluation from before the run was resumed or replaced is of another model."""
    final = run.get("final_model", {}).get("step")
    if "history" in scores:
        is_of_run = scores["history"] == history_digest(each for each in records if each["step"] <= scores["step"])
        return is_of_run and (final in (None, scores["step"]) or "checkpoint-" in Path(scores["checkpoint"]).name)
    # The first release did not record which weights it scored.
    losses = [each["eval_loss"] for each in records if "eval_loss" in each and each["step"] == final]
    is_untouched = "files" not in run and run.get("run_id") in (None, run.get("attempt"))
    return is_untouched or any(math.isclose(loss, scores.get("eval_loss", 0), rel_tol=1e-3) for loss in losses)


def _object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


Point = tuple[float, float]


class Tick(NamedTuple):
    at: float
    label: str


class Curve(NamedTuple):
    run: int
    line: str
    band: str  # from the least to the greatest value behind each point
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def chart(title: str, series: Sequence[Sequence[Point]]) -> Chart | None:
    """`series` has each run's (step, value) pairs."""
    buckets = [_buckets(points) for points in series]
    values = [value for own in buckets for _, *three in own for value in three]
    if not values:
        return None
    last_step = max(max(points[-1][0] for points in series if points), 1)
    y_values = _round_numbers(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_values[0]) / (y_values[-1] - y_values[0]), 1)

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in points)

    curves = []
    for run, own in enumerate(buckets):
        means = [(step, mean) for step, mean, _, _ in own]
        outline = [(step, low) for step, _, low, _ in own] + [(step, high) for step, _, _, high in reversed(own)]
        dots = [(x(step), y(mean), f"step {step:,.0f}: {mean:.5g}") for step, mean in means if len(own) <= _DOTTED]
        curves.append(Curve(run, path(means), path(outline) if len(own) < len(series[run]) else "", dots))
    steps = [step for step in _round_numbers(0, last_step) if step <= last_step and step == int(step)]
    x_ticks = [Tick(x(step), f"{step:,.0f}") for step in steps]
    return Chart(title, curves, x_ticks, [Tick(y(value), _label(value)) for value in y_values])


def _buckets(points: Sequence[Point]) -> list[tuple[float, float, float, float]]:
    """The mean step, and the mean, the least and the greatest value, so that a single spike still shows."""
    size = -(-len(points) // _POINTS)
    groups = (zip(*points[first : first + size], strict=True) for first in range(0, len(points), size or 1))
    return [(fmean(steps), fmean(values), min(values), max(values)) for steps, values in groups]


def _round_numbers(low: float, high: float) -> list[float]:
    """About five, which enclose both."""
    if high - low <= abs(high) * 1e-6:
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}" if abs(value) > 1e-3 else f"{value:.3g}"


_CURVES: dict[str, Callable[[dict[str, Any]], float | None]] = {
    "Training loss": lambda step: step["loss"],
    "Learning rate": lambda step: step["learning_rate"],
    "Gradient norm": lambda step: step["grad_norm"],
    "Tokens per second": lambda step: step["tokens"] / step["seconds"] if step["seconds"] else None,
}
# That only some runs have, in their steps or their evaluations.
_FIGURES = {
    "reward": "Reward",
    "eval_reward": "Held-out reward",
    "eval_score": "Held-out metric",
    "completion_length": "Tokens in a completion",
    "truncated_share": "Share of completions cut off",
    "equal_reward_share": "Share of prompts with equal rewards",
    "kl": "Divergence",
    "reward_accuracy": "Reward accuracy",
    "eval_reward_accuracy": "Held-out reward accuracy",
    "reward_margin": "Reward margin",
    "eval_reward_margin": "Held-out reward margin",
    "reward_chosen": "Reward of chosen answers",
    "reward_rejected": "Reward of rejected answers",
    "cross_entropy": "The targets' cross-entropy",
    "busiest_expert": "Load of the busiest expert",
}


def write_report(folders: Sequence[str | Path], output: str | None = None) -> Path:
    if not folders:
        raise InputError("Say which runs to report on, as in: finetune report runs/first runs/second")
    page = report_html([run for folder in folders for run in _runs_in(folder)])
    path = expanded(output) if output else (expanded(folders[0]) if len(folders) == 1 else Path()) / FILE_NAME
    try:
        if path.exists() and _MARK.encode() not in path.read_bytes()[:1000]:
            raise InputError(f"{path} exists, and is not a report of finetune's. Choose another --output.")
        write_durably(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
    return path


def _runs_in(folder: str | Path) -> Sequence[str | Path]:
    """A sweep stands for its trials."""
    trials = expanded(folder).glob("trial-*/run.json") if (expanded(folder) / SWEEP).is_file() else ()
    return sorted((run.parent for run in trials), key=lambda trial: (len(trial.name), trial.name)) or [folder]


def report_html(folders: Sequence[str | Path], curves_only: bool = False) -> str:
    runs = [read_run(expanded(folder), str(folder)) for folder in folders]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    try:
        return environment.get_template("curves.html" if curves_only else "page.html").render(
            runs=runs,
            charts=_charts(runs)[: 2 if curves_only else None],
            frame=_FRAME,
            results=_table([_results(run) for run in runs]),
            differing={name: own for name, own in _table(map(_settings, runs)).items() if len(set(own)) > 1},
            command=_command,
            as_flags=as_flags,
            settings=_settings,
            data=lambda run: [line for source in run.description["data"]["sources"] for line in source_lines(source)],
        )
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(f"The records of {', '.join(map(str, folders))} are damaged ({error!r}).") from error


def _charts(runs: list[RunRecords]) -> list[Chart]:
    found = [
        chart(title, [[(s["step"], v) for s in run.steps if (v := value(s)) is not None] for run in runs])
        for title, value in _CURVES.items()
    ]
    evaluated = [[(record["step"], record["eval_loss"]) for record in run.evaluations] for run in runs]
    names = dict.fromkeys(name for run in runs for step in run.steps for name in step)
    own = {name: name.replace("rewards/", "Reward: ").removeprefix("logged/") for name in names if "/" in name}
    figures = [
        chart(
            title, [[(each["step"], each[key]) for each in run.steps + run.evaluations if key in each] for run in runs]
        )
        for key, title in (dict(list(_FIGURES.items())[:2]) | own | _FIGURES).items()
    ]
    if all(map(_samples_rollouts, runs)):  # whose loss says nothing of progress
        found = figures + found[1:]
    else:
        found[1:1] = [chart("Evaluation loss", evaluated), *figures]
    return [chart for chart in found if chart]


def _samples_rollouts(run: RunRecords) -> bool:
    return bool(run.description["settings"].get("objective") == "grpo")


def _table(columns: Any) -> dict[str, list[str]]:
    columns = list(columns)
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name, "") for column in columns] for name in names}


def _results(run: RunRecords) -> dict[str, str]:
    planned, execution = run.description["plan"]["steps"], run.description["execution"]
    seconds, tokens = (sum(step[key] for step in run.steps) for key in ("seconds", "tokens"))
    rows = {"Model": run.description["settings"]["model_name"], "Steps": f"{len(run.steps):,} of {planned:,}"}
    for earlier in run.description.get("earlier_settings", ()):
        rows[f"Up to step {earlier['until_step']:,}"] = as_flags(earlier["settings"])
    if run.evaluations and not _samples_rollouts(run):
        first, best = run.evaluations[0], min(run.evaluations, key=lambda record: record["eval_loss"])
        last = run.final.get("eval_loss", run.evaluations[-1]["eval_loss"])
        rows["Evaluation loss"] = (f"{first['eval_loss']:.4f} → " if first["step"] == 0 else "") + f"{last:.4f}"
        rows["Lowest"] = f"{best['eval_loss']:.4f}, at step {best['step']:,}"
    if "difference" in run.comparison:
        step = " at step {step:,}" if "step" in run.comparison else ""
        rows["Given to evaluate"] = f"{{checkpoint}}{step}, and {{samples:,}} samples of {{data}}".format_map(
            run.comparison
        )
    for key, (label, digits) in shown_scores(run.final | run.comparison).items():
        if key in run.comparison.get("difference", ()):
            base, change = run.comparison["base"][key], run.comparison["difference"][key]
            interval = f"95% interval of the change: {interval_text(change, digits)}"
            rows[f"{label}, by evaluate"] = f"{base:.{digits}f} → {run.comparison[key]:.{digits}f} ({interval})"
        elif key in run.final and key not in ("eval_loss", "eval_perplexity"):
            before = (run.final.get("before") or {}).get(key)
            rows[label] = ("" if before is None else f"{before:.{digits}f} → ") + f"{run.final[key]:.{digits}f}"
    if seconds:
        rows["Training"] = f"{tokens:,} tokens in {timedelta(seconds=round(seconds))}, {tokens / seconds:,.0f} a second"
    rows["Trained"] = "{trained_parameters:,} of {parameters:,} parameters".format_map(execution)
    return rows | {"Ran on": "{device}, {layout}, {compute} compute".format_map(execution)}


def _settings(run: RunRecords) -> dict[str, str]:
    return {name: as_typed(value) for name, value in flat_values(run.description["settings"]).items()}


def _command(run: RunRecords) -> str:
    changed = {
        name: value
        for name, value in _settings(run).items()
        if name in FIELDS and name not in _NOT_REPEATED and value != as_typed(FIELDS[name].default)
    }
    # A resumed run keeps the global batch of its start, whatever its flags say now.
    execution, rows = run.description["execution"], run.description["plan"]["rows_per_step"]
    settings, ranks = run.description["settings"], execution.get("data_parallel", execution["processes"])
    launcher = "python" if execution["processes"] == 1 else f"torchrun --nproc_per_node {execution['processes']}"
    is_exact = settings["batch_size_training"] * settings["gradient_accumulation_steps"] * ranks == rows
    is_exact |= settings.get("global_batch_size") == rows
    remark = "" if is_exact else f"  # and batch flags that give {rows} rows a step"
    return f"{launcher} -m finetune {as_flags(changed)}{remark}"
