"""The commands and their flags, and both as text: `--help` and the reference page."""

import argparse
import functools
from typing import Annotated, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from finetune.config.flags import FIELDS
from finetune.config.schema import GROUPS, SECTIONS
from finetune.config.section import Section
from finetune.config.verb_settings import (
    CheckSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    PlanSettings,
    ReportSettings,
    ServeSettings,
    SweepSettings,
)

_Flags = dict[str, FieldInfo]

_CONFIG = FieldInfo(
    default=None,
    description="A YAML file of settings, which flags override, or a bundled one such as demo, dpo or llama3.1-8b-lora",
)


class Verb(NamedTuple):
    summary: str
    usage: str
    options: type[Section]  # its own flags
    common_settings: str = ""  # for its short help. A command without any takes no settings

    @property
    def flags(self) -> _Flags:
        return _flags(self.options) | (FIELDS | {"config": _CONFIG} if self.common_settings else {})


VERBS = {
    "train": Verb(
        "Fine-tune a model. The word train may be left out",
        "--model_name MODEL --dataset FILE --auto",
        Section,
        "model_name dataset auto output_dir use_peft quantization num_epochs lr batch_size_training "
        "resume_from_checkpoint config",
    ),
    "plan": Verb(
        "Show what train would learn from, and in how much memory",
        "--model_name MODEL --dataset FILE",
        PlanSettings,
        "model_name dataset auto prompt_template response_column use_peft quantization device_memory config",
    ),
    "sweep": Verb(
        "Train with several values of settings, and keep the best",
        "--model_name MODEL --dataset FILE --grid JSON",
        SweepSettings,
        "model_name dataset auto output_dir eval_dataset best_metric config",
    ),
    "evaluate": Verb(
        "Score a tuned model, and compare it with the one it started from",
        "--checkpoint DIR",
        EvaluateSettings,
        "dataset metric generation_samples max_new_tokens max_eval_step quantization device",
    ),
    "generate": Verb(
        "Answer a prompt, each row of a file, or a chat in the terminal",
        "--checkpoint DIR [--prompt TEXT | --dataset FILE]",
        GenerateSettings,
        "max_new_tokens temperature top_p top_k repetition_penalty seed quantization device",
    ),
    "serve": Verb("Answer on an OpenAI-style endpoint", "--checkpoint DIR", ServeSettings),
    "export": Verb(
        "Write a run's model as safetensors, an adapter or GGUF", "--checkpoint DIR --output_dir DIR", ExportSettings
    ),
    "report": Verb("Write an HTML page about one run, or compare several", "DIR [DIR ...]", ReportSettings),
    "check": Verb("Test the fast paths on this machine against plain transformers", "", CheckSettings),
}


def help_text(name: str, all_flags: bool) -> str:
    """The help of a command. Any other name gets that of train, with a list of the commands."""
    verb = VERBS.get(name, VERBS["train"])
    commands = "".join(f"\n  {each:10}{VERBS[each].summary}" for each in VERBS)
    overview = f"Fine-tune a Llama-family model. Without arguments, run the demo.\n\nCommands:{commands}"
    parser = argparse.ArgumentParser(
        usage=" ".join(filter(None, ["finetune", name if name in VERBS else "[COMMAND]", verb.usage, "[flags]"])),
        description=f"{verb.summary}." if name in VERBS else overview,
        epilog="Defaults are in brackets. A true|false flag alone means true.",
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=30),
        add_help=False,
    )
    own = _flags(verb.options)
    reopens_a_run = "checkpoint" in own  # then the run's settings stand in for the defaults and the config
    sections = {"Flags": own}
    if verb.common_settings and all_flags:
        sections |= _settings() if reopens_a_run else {"Config": {"config": _CONFIG}} | _settings()
    elif verb.common_settings:
        heading = "Flags of train, which override the run's" if reopens_a_run else "Common flags of train"
        common = {flag: verb.flags[flag] for flag in verb.common_settings.split()}
        sections[f"{heading} (--help all lists the rest)"] = common
    for heading, flags in sections.items():
        group = parser.add_argument_group(heading)
        for flag, field in flags.items():
            default = "none" if reopens_a_run and flag not in own else _default(field)
            meaning = f"{field.description} [{default}]".removesuffix(" [none]")
            group.add_argument(f"--{flag}", metavar=_values(field), help=meaning.replace("%", "%%"))
    return parser.format_help().rstrip()


def reference_tables() -> str:
    """The Markdown tables of docs/settings.md."""
    of_verbs = {str(verb.options.__doc__): _flags(verb.options) for verb in VERBS.values() if verb.options.model_fields}
    lines = []
    for heading, flags in (_settings() | of_verbs).items():
        lines += [f"## {heading}", "", "| Flag | Values | Default | Meaning |", "|---|---|---|---|"]
        for flag, field in flags.items():
            lines.append(
                f"| `--{flag}` | {_values(field).replace('|', ', ')} | {_default(field)} | {field.description} |"
            )
        lines.append("")
    return "\n".join(lines)


def _settings() -> dict[str, _Flags]:
    """The flags of train, under their headings."""
    prefixed = [("", section) for section in SECTIONS] + [(f"{name}.", group) for name, group in GROUPS.items()]
    return {str(section.__doc__): _flags(section, prefix) for prefix, section in prefixed}


def _flags(section: type[Section], prefix: str = "") -> _Flags:
    return {f"{prefix}{field.alias or name}": field for name, field in section.model_fields.items()}


def _values(field: FieldInfo) -> str:
    declared = field.annotation
    if get_args(declared) == (int, Literal["all"]):
        return "N|all"
    if type(None) in get_args(declared):
        declared = get_args(declared)[0]
    if get_origin(declared) is Annotated:
        declared = get_args(declared)[0]
    if get_origin(declared) is Literal:
        return "|".join(get_args(declared))
    if get_origin(declared) is tuple:
        return "NUMBER,NUMBER" if "float" in str(declared) else "NAME,NAME"
    by_type: dict[object, str] = {bool: "true|false", int: "N", float: "NUMBER"}
    return by_type.get(declared, "TEXT")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, tuple):
        return ",".join(field.default) or "none"
    return field.default if isinstance(field.default, str) else str(field.default).lower()
