"""The command line: parse, dispatch, and turn errors into exit codes."""

import re
import sys
from collections.abc import Sequence
from importlib import metadata

import fire

from finetune import commands
from finetune.config.describe import help_text
from finetune.config.names import FIELDS, full_name
from finetune.errors import InputError, TrainingError
from finetune.tracking.console import is_first_process, printable
from finetune.tracking.summary import summary_text

_FLAG = re.compile(r"--|-[A-Za-z]")


def entry_point() -> None:
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: Sequence[str]) -> int:
    try:
        _dispatch(list(arguments))
    except (InputError, TrainingError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments) or arguments == ["help"]:
        print(help_text())
    elif arguments == ["--version"]:
        print(metadata.version("finetune-llama"))
    elif not arguments:
        print("No arguments, so running the demo (--config demo). --help lists the settings.", file=sys.stderr)
        _dispatch(["--config", "demo"])
    else:
        verb = "train" if _FLAG.match(arguments[0]) else arguments.pop(0)
        if verb not in _VERBS:
            raise InputError(f"There is no command {verb!r}. Use {', '.join(_VERBS)}, or start with a --flag.")
        fire.Fire(_VERBS[verb], _joined_flags(arguments), name="finetune")


def _joined_flags(arguments: list[str]) -> list[str]:
    """Rewrite the arguments as `--name=value`, the one form that fire does not reinterpret.

    Left alone, fire reads `--normalize` as `rmalize=False`, and minds a stray word only after the whole run.
    """
    joined = []
    while arguments:
        argument = arguments.pop(0)
        if not _FLAG.match(argument):
            raise InputError(
                f"{argument!r} belongs to no flag. Quote a value that has spaces, and join a list with commas."
            )
        typed, equals, value = argument.lstrip("-").partition("=")
        name = typed if typed == "config" else full_name(typed)
        if not equals:
            if arguments and not _FLAG.match(arguments[0]):
                value = arguments.pop(0)
            elif name == "mixed_precision" or (name in FIELDS and FIELDS[name].annotation is bool):
                value = "true"
            else:
                raise InputError(f"--{name} needs a value, as in --{name} VALUE.")
        joined.append(f"--{name}={value}")
    return joined


@fire.decorators.SetParseFn(str)  # type: ignore[untyped-decorator]
def _train(**flags: str) -> None:
    results = commands.main(**flags)
    if is_first_process():
        print(summary_text(results))


_VERBS = {"train": _train}
