"""`finetune evaluate`: a tuned model beside its base, sample by sample."""

import json
import logging
import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from finetune.adapters.setup import saved_config
from finetune.build import BuiltModel
from finetune.config.answer_settings import BUILT_IN_METRICS, BUILT_IN_REWARDS
from finetune.config.dataset_names import expanded, name_of
from finetune.config.flags import as_flags
from finetune.config.load import check_paths
from finetune.config.schema import Settings
from finetune.config.verb_settings import EvaluateSettings
from finetune.data.overview import describe_part
from finetune.data.preparation import load_evaluation
from finetune.data.samples import Samples
from finetune.data.schedule import filling_rows
from finetune.errors import InputError
from finetune.evaluation.answering import HeldOutRows, labels_of
from finetune.evaluation.metrics import Scores, differences
from finetune.evaluation.stored import StoredScorer
from finetune.files import write_durably
from finetune.generation.rollouts import try_rewards
from finetune.grading.labels import as_label
from finetune.grading.metrics import Metrics
from finetune.grading.rewards import Rewards
from finetune.runs.base_model import BaseRecord
from finetune.runs.loading import Reopened, reopen
from finetune.runs.other_models import checked_config, reference_settings, weights_identity
from finetune.tracking.console import counted
from finetune.tracking.records import history_digest
from finetune.tracking.views import log_source

log = logging.getLogger(__name__)


def evaluate(
    options: EvaluateSettings, flags: Mapping[str, Any], loaded: BuiltModel | None = None
) -> tuple[dict[str, Any], str | None]:
    """The results, and why they could not be saved if so. `loaded` is the tuned model, if that is in memory."""
    if "dataset" in flags and "eval_dataset" not in flags:
        flags = {"eval_dataset" if name == "dataset" else name: value for name, value in flags.items()}
    opened = reopen(options.checkpoint, flags, options.compare)
    rewards = _rewards(opened, flags) if opened.settings.reads_prompts else None
    samples, world = _samples(opened, flags), opened.world
    rows = _rows(opened, samples, flags)
    world.on_main(rows.try_metrics)
    if rewards:
        world.on_main(lambda: try_rewards(rewards, samples, opened.encoder.tokenizer, 1))
    reference = _reference(opened, flags) if opened.settings.compares_reference else None
    folder = world.on_main(lambda: _new_folder(opened))
    compares = options.compare and _base_is_there(opened, is_given="model_name" in flags)
    log.info(f"Scoring {options.checkpoint} on {counted(len(samples), 'sample')}.")
    tuned, base = _scores(opened, StoredScorer(opened, rows, rewards), loaded, compares, reference)
    results: dict[str, Any] = {**tuned.summary(), "samples": len(samples), "generated": len(tuned.answers)}
    if base:
        results |= {"base": base.summary(), "difference": differences(tuned, base, opened.settings.seed)}
    settings = opened.settings
    results["data"] = ", ".join(map(name_of, settings.eval_sources)) or "the run's evaluation data"
    results |= {"checkpoint": options.checkpoint, "predictions": str(folder / "predictions.jsonl")}
    results["time"] = datetime.now(UTC).isoformat(timespec="microseconds")
    if opened.origin and opened.origin.records:
        results |= {"step": opened.origin.steps, "history": history_digest(opened.origin.records)}
    failure = world.on_main(lambda: _write(folder, results, _predictions(rows, tuned, base)))
    return results | {"predictions": None} if failure else results, failure


def _samples(opened: Reopened, flags: Mapping[str, Any]) -> Samples:
    settings, encoder, is_given = opened.settings, opened.encoder, "eval_dataset" in flags
    stored = list(map(name_of, settings.eval_sources or settings.sources))
    if not is_given and (not (opened.origin and opened.origin.run) or any(name.startswith("<") for name in stored)):
        raise InputError("No run says which file to evaluate on. Give it as --dataset.")
    if not is_given and opened.was_formatted and not settings.formatting_func:
        raise InputError(
            "The run's rows went through a function, which runs only when you name it. Add --formatting_func."
        )
    check_paths(settings.model_copy(update={"dataset": settings.eval_sources or settings.sources}))
    if opened.origin and not is_given:  # a --seed is for sampling, and must not hold other rows out
        settings = settings.model_copy(update={"seed": opened.origin.run["settings"]["seed"]})
    load = partial(load_evaluation, settings, encoder)
    # The user's function may add tokens, which every rank has to know.
    samples, parts = load() if "custom_dataset" in stored else opened.world.once_per_node(load)
    saved = opened.prompt_format
    for part in parts:
        log_source(describe_part(part))
        if saved and any(
            (found.prompts, found.is_chat) != (saved.prompts, saved.is_chat) for found in part.report.formats
        ):
            log.warning(f"{part.report.source} is not prompted as training was, which read {saved.name}.")
    run = opened.origin.run if opened.origin else {}
    if not is_given and (run["evaluation"] or {}).get("fingerprint") != samples.fingerprint():
        if run["evaluation"] is None:
            raise InputError("The run held nothing out, so all its rows were trained on. Give others as --dataset.")
        if not parts:
            raise InputError(
                "The data or the settings have changed, so the rows that the run held out cannot be told from those "
                "that it trained on. Undo the change, or give other rows as --dataset."
            )
        log.warning("These are not quite the samples that the run was evaluated on: has the data changed?")
    if settings.row_style == "concat":
        log.info("Each sample is scored on its own, so the loss may differ from that of the run's concat rows.")
    return _within_limit(samples, settings, run, flags) if settings.max_eval_step else samples


def _within_limit(samples: Samples, settings: Settings, run: Mapping[str, Any], flags: Mapping[str, Any]) -> Samples:
    """--max_eval_step counts the batches that the run would have made of them."""
    stored = {name: value for name, value in run.get("settings", {}).items() if name not in flags}
    packs = flags.get("batching_strategy", stored.get("batching_strategy")) == "packing" and not settings.reads_prompts
    execution = run.get("execution", {})
    ranks = execution.get("data_parallel", execution.get("processes", 1))
    rows = settings.max_eval_step * stored.get("val_batch_size", settings.val_batch_size) * ranks
    style = settings.packing_style if packs else "padding"
    return filling_rows(samples, rows, style, settings.context_length, settings.seed)


def _base_is_there(opened: Reopened, is_given: bool) -> bool:
    """A whole model can be scored without it."""
    try:
        if opened.base and opened.origin:
            if not is_given:
                opened.origin.check_base_exists(opened.base.model_name)
            opened.origin.check_base(opened.base)
            _check_first_adapter(opened.base)
    except InputError as error:
        log.warning(f"The base model is not compared. {error}")
        return False
    return opened.base is not None


def _rows(opened: Reopened, samples: Samples, flags: Mapping[str, Any]) -> HeldOutRows:
    settings, tokenizer = opened.settings, opened.encoder.tokenizer
    stored = settings.metric or ()
    if "metric" not in flags and (own := [each for each in stored if each not in BUILT_IN_METRICS]):
        log.warning(f"The metric {own[0]} is left out: Python code runs only when you name it, with --metric.")
        settings = settings.model_copy(update={"metric": tuple(each for each in stored if each not in own)})
    rows = HeldOutRows(samples, tokenizer, settings, Metrics(settings), labels_of(samples, tokenizer, settings))
    of_run = opened.origin.run.get("labels", ()) if opened.origin else ()
    # A few rows do not show a set of labels, and other data need not have the run's.
    has_those = bool(of_run) and as_label(rows.row(0).get("reference", "")) in map(as_label, of_run)
    return replace(rows, labels=of_run) if has_those else rows


def _scores(
    opened: Reopened, scorer: StoredScorer, loaded: BuiltModel | None, compares: bool, reference: Settings | None
) -> tuple[Scores, Scores | None]:
    """Of the tuned model and of its base. Each is loaded only once the one before it is gone."""
    scored = [scorer.of(loaded or opened.tuned())]
    if compares and opened.base:
        log.info("Scoring the model that it started from.")
        scored.append(scorer.of(opened.build(opened.base)))
    if reference:
        is_scored = reference is opened.base and len(scored) > 1
        scorer.take_as_reference(scored[1] if is_scored else scorer.of(opened.build(reference), answers=False))
    tuned, *base = map(scorer.finished, scored)
    return tuned, base[0] if base else None


def _rewards(opened: Reopened, flags: Mapping[str, Any]) -> Rewards:
    given = opened.settings.reward or ()
    if "reward" not in flags and (own := [each for each in given if each not in BUILT_IN_REWARDS]):
        if any(each.startswith("<") for each in own):
            raise InputError(f"The run's reward {own[0]} was given in Python. Give it as --reward path.py:function.")
        raise InputError(
            f"The run's reward is Python code, which runs only when you name it. Add {as_flags({'reward': given})}"
        )
    if not given:
        raise InputError("No run says what to reward. Give --reward.")
    return Rewards(opened.settings)


def _reference(opened: Reopened, flags: Mapping[str, Any]) -> Settings:
    """Rewards mean something only against the model that the run compared with."""
    settings, origin = opened.settings, opened.origin
    reference = reference_settings(settings) if settings.reference_model else opened.base
    if reference is None:
        raise InputError(
            f"No run says which model --objective {settings.objective} compared with. Give --reference_model."
        )
    if reference is not opened.base:
        checked_config(reference, "reference_model", opened.encoder.tokenizer)
    elif origin:
        origin.check_base_exists(reference.model_name)
        origin.check_base(reference)
        _check_first_adapter(reference)
    is_chosen = any(name.startswith(("reference_model", "quantization", "tokenizer_name", "rope_")) for name in flags)
    if origin and "reference" in origin.run and not is_chosen:
        checked = origin.base if reference is opened.base else None  # whose files need not be read again
        record = checked or opened.world.once_per_node(lambda: BaseRecord.of(reference, opened.encoder.tokenizer))
        if weights_identity(reference, record) != origin.run["reference"]:
            raise InputError(
                f"The reference, {reference.from_peft_checkpoint or reference.model_name}, has changed since the run "
                "compared with it. Give a copy of that one, or the one that you mean now, as --reference_model."
            )
    return reference


def _check_first_adapter(base: Settings) -> None:
    try:
        if base.from_peft_checkpoint:
            saved_config(base)
    except InputError as error:
        raise InputError(
            f"The run started from the adapter in {base.from_peft_checkpoint}, which cannot be read. "
            "If it has moved, say where with --from_peft_checkpoint."
        ) from error


def _predictions(rows: HeldOutRows, tuned: Scores, base: Scores | None) -> str:
    lines = []
    for index in range(len(rows.samples)):
        row: dict[str, Any] = {"place": rows.samples.where(index), **rows.row(index)}
        for key, scores in {"after": tuned, "before": base}.items():
            if scores:
                row |= {key: scores.answers[index]} if index < len(scores.answers) else {}
                if scores.targets[index]:
                    loss = float(scores.losses[index] / scores.targets[index])
                    row |= {f"reward_{key}": 0.0 - loss} if "eval_reward" in scores.figures else {f"loss_{key}": loss}
        figures = {name.removeprefix("eval_"): float(own[index]) for name, own in tuned.of_rows.items()}
        row |= {name: value for name, value in figures.items() if not math.isnan(value)}
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


def _new_folder(opened: Reopened) -> Path:
    """Made before the work, so that a place that cannot be written costs nothing."""
    origin, given = opened.origin, opened.settings.output_dir
    run = origin and (origin.path.parent if origin.is_checkpoint else origin.path)
    home = expanded(given) if given else (run if run and (run / "run.json").exists() else Path("runs")) / "evaluations"
    try:
        home.mkdir(parents=True, exist_ok=True)
        if given and not any((home / name).exists() for name in ("predictions.jsonl", "evaluation.json")):
            return home
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=home))
        folder.chmod(home.stat().st_mode)
        return home / folder.name
    except OSError as error:
        raise InputError(f"Cannot write to {home}: {error.strerror}. Choose another --output_dir.") from error


def _write(folder: Path, results: Mapping[str, Any], predictions: str) -> str | None:
    try:
        write_durably(folder / "predictions.jsonl", predictions)
        write_durably(folder / "evaluation.json", json.dumps(results, indent=2) + "\n")
    except OSError as error:
        return f"Cannot write the results to {folder}: {error.strerror}. Free some space, or give --output_dir."
    return None
