"""The commands as functions. Whatever can be checked without torch is checked before torch is imported."""

import logging
import os
from typing import TYPE_CHECKING, Any

from finetune.commands.check.cases import chosen_cases
from finetune.config.answer_settings import as_functions, function_name
from finetune.config.dataset_names import exists, expanded, hub_reference
from finetune.config.load import by_full_name, changed, check_paths, load_settings, notices
from finetune.config.model_settings import lora_settings_of
from finetune.config.roles import unused_by
from finetune.config.schema import Settings
from finetune.config.verb_settings import CheckSettings, EvaluateSettings, GenerateSettings, PlanSettings, SweepSettings
from finetune.errors import InputError
from finetune.tracking.console import start_logging
from finetune.tracking.folder import RunFolder
from finetune.tracking.run_files import best_trial

if TYPE_CHECKING:
    from finetune.commands.load import LoadedRun
    from finetune.training.run import Run

log = logging.getLogger(__name__)


def main(**settings: Any) -> dict[str, Any]:
    """Fine-tune as the command does, and return the results. The keywords are the command's flags."""
    return prepare(**settings).train()


def plan(options: PlanSettings, **settings: Any) -> dict[str, Any]:
    """What `main` would train on. No weights are loaded."""
    checked = _checked(settings)
    _warn_of_unused("plan", settings)

    from finetune.commands.plan import preview

    return preview(checked, options)


def evaluate(options: EvaluateSettings, **flags: Any) -> tuple[dict[str, Any], str | None]:
    _check_early(options.checkpoint, flags)
    _warn_of_unused("evaluate", flags)

    from finetune.commands.evaluate import evaluate

    return evaluate(options, flags)


def generate(options: GenerateSettings, **flags: Any) -> None:
    _check_early(options.checkpoint, flags)
    _warn_of_unused("generate", flags)

    from finetune.commands.generate import generate

    generate(options, flags)


def check(options: CheckSettings) -> None:
    start_logging()
    cases = chosen_cases(int(os.environ.get("WORLD_SIZE", "1")), options.only or (), options.skip or ())

    from finetune.commands.check import workers

    workers.check(options, cases)


def _check_early(checkpoint: str, flags: dict[str, Any]) -> None:
    """The rest has to wait for the run's own settings."""
    start_logging()
    if not (exists(checkpoint) or hub_reference(checkpoint)):
        raise InputError(f"--checkpoint {checkpoint} is not a folder. Give a run's folder, a checkpoint or a Hub id.")
    if "config" in flags:
        raise InputError("The settings come from the run. Give what differs as flags, and leave out --config.")


def _warn_of_unused(verb: str, flags: dict[str, Any]) -> None:
    if unused := unused_by(verb, flags):
        hint = (
            " It prints its answers, which > FILE or --output FILE saves."
            if verb == "generate" and "output_dir" in unused
            else ""
        )
        log.warning(f"{verb} does not use {', '.join(f'--{name}' for name in unused)}.{hint}")


def prepare(**settings: Any) -> "Run":
    """Build everything that `main` would, and train nothing. Call `train()` on the result.

    Beside the flags, it takes a loaded `model` and `tokenizer`, which stay as they are; a `peft.LoraConfig` as
    `peft_config`; and `callbacks`, which get each line of metrics.jsonl as a dict, and end the run by returning True.
    """
    model, tokenizer, callbacks = _objects_taken_from(settings)
    checked = _checked(settings)
    folder = RunFolder(checked)
    folder.check()

    from finetune.commands.train import Handed, assemble

    return assemble(checked, folder, Handed(model, tokenizer, callbacks))


def load(checkpoint: str | os.PathLike[str], **settings: Any) -> "LoadedRun":
    """Open a run's folder, a checkpoint or any model, to evaluate it and to ask it. The keywords override the run's."""
    _check_early(checkpoint := os.fspath(checkpoint), settings)
    flags = by_full_name(settings)
    _warn_of_unused("evaluate", flags)

    from finetune.commands.load import LoadedRun

    return LoadedRun(checkpoint, flags)


def sweep(options: SweepSettings, **flags: Any) -> dict[str, Any]:
    from finetune.commands.sweep import sweep

    start_logging()
    return sweep(options, flags, _checked)


def _objects_taken_from(settings: dict[str, Any]) -> tuple[Any, Any, list[Any]]:
    model = None if isinstance(settings.get("model"), str | os.PathLike) else settings.pop("model", None)
    if model is not None:
        if "model_name" in settings:
            raise InputError("model and model_name both say what to tune. Give one of them.")
        settings["model_name"] = type(model).__name__  # until it is known which files hold it
    if isinstance(settings.get("tokenizer"), str | os.PathLike):
        settings["tokenizer_name"] = settings.pop("tokenizer")
    tokenizer = settings.pop("tokenizer", None)
    if callable(best := settings.get("best_metric")):
        metrics = as_functions(settings.get("metric") or ())
        settings |= {"metric": metrics if best in metrics else (*metrics, best), "best_metric": function_name(best)}
    given = settings.pop("callbacks", None) or []
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, callbacks)):
        raise InputError(
            "A callback is a function that takes a step's or an evaluation's record. Give a list of those."
        )
    _take_peft_config(settings)
    return model, tokenizer, callbacks


def _take_peft_config(settings: dict[str, Any]) -> None:
    config = settings.pop("peft_config", None)
    if config is None and hasattr(settings.get("lora_config"), "peft_type"):
        config = settings.pop("lora_config")
    if config is None:
        return
    flags = by_full_name({name: value for name, value in settings.items() if name != "config"})
    if beside := [
        name for name in flags if name.startswith("lora_config.") or (name == "use_peft" and not flags[name])
    ]:
        raise InputError(f"The LoraConfig and {beside[0]} both say what to train. Give one of them.")
    settings |= {"use_peft": True, "lora_config": lora_settings_of(config)}


def _checked(given: dict[str, Any]) -> Settings:
    start_logging()
    settings = load_settings(given)
    check_paths(settings)
    models = ("model_name", "from_peft_checkpoint", "reference_model", "teacher_model")
    trials = {flag: best_trial(expanded(name)) for flag in models if (name := getattr(settings, flag))}
    if any(trials.values()):
        settings = changed(settings, {flag: str(trial) for flag, trial in trials.items() if trial})
    for notice in () if settings.auto else notices(settings):
        log.warning(notice)
    return settings
