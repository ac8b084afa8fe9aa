"""The command line: parse, dispatch, and turn errors into exit codes."""

import argparse
import functools
import io
import json
import operator
import os
import re
import select
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import metadata
from typing import TypeVar

from rich.console import Console

from finetune import api
from finetune.commands.export import export_run
from finetune.config.describe import VERBS, Verb, help_text
from finetune.config.flags import full_names, may_stand_alone
from finetune.config.load import validated
from finetune.config.other_names import ACCEPTED, RENAMED, SWITCHES, in_our_names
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
from finetune.errors import InputError, TrainingError
from finetune.tracking.console import is_first_process, printable
from finetune.tracking.views import plan_text, scores_text, summary_text, sweep_text

S = TypeVar("S", bound=Section)

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|\Z)")
_STDOUT = 1


def entry_point() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an accent in an answer must not fail a finished run
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        sys.exit(run_command(sys.argv[1:]))

    from finetune.parallel.ending import ending_together

    with ending_together() as report_once:
        code = run_command(sys.argv[1:], report_once)
    if code:
        os._exit(code)  # an orderly exit would wait for ranks that are gone


def run_command(arguments: Sequence[str], report_once: Callable[[Callable[[], int]], int] = operator.call) -> int:
    try:
        _dispatch(list(arguments))
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads_the_output():
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # Python flushes once more as it exits
            return 128 + signal.SIGPIPE
        return report_once(functools.partial(_show_failure, error))
    return 0


def _nobody_reads_the_output() -> bool:
    """As after `| head`. Any other broken pipe is a failure."""
    poll = select.poll()
    poll.register(_STDOUT, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _show_failure(error: BaseException) -> int:
    """Show a failure, and return its exit code."""
    if isinstance(error, InputError | TrainingError):
        message = f"error: {error}"
    elif isinstance(error, KeyboardInterrupt):
        message = str(error) or "Interrupted."
    else:
        rank = f"Rank {os.environ['RANK']} failed:\n" if "RANK" in os.environ else ""
        message = rank + "".join(traceback.format_exception(error)).rstrip()
    print(printable(message), file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def _dispatch(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments) or arguments == ["help"]:
        print(help_text(arguments[0], all_flags=arguments[-2:] in (["-h", "all"], ["--help", "all"])))
    elif arguments == ["--version"]:
        print(metadata.version("finetune-llama"))
    elif not arguments:
        print("No arguments, so running the demo (--config demo). --help lists the settings.", file=sys.stderr)
        _dispatch(["--config", "demo"])
    else:
        verb = "train" if _FLAG.match(arguments[0]) else arguments.pop(0)
        if verb not in VERBS:
            raise InputError(f"There is no command {verb!r}. Use {', '.join(VERBS)}, or start with a --flag.")
        words, flags = _parse(arguments, VERBS[verb])
        if words and verb != "report":
            raise InputError(
                f"{words[0]!r} belongs to no flag. Quote a value that has spaces, and join a list with commas."
            )
        _RUNNERS[verb](*words, **flags)


def _parse(arguments: list[str], verb: Verb) -> tuple[list[str], dict[str, str]]:
    """The words that belong to no flag, and the value of each flag as typed."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, argument_default=argparse.SUPPRESS)
    for name, field in verb.flags.items():
        alone = may_stand_alone(name, field)
        parser.add_argument(f"--{name}", nargs="?" if alone else None, const=" true" if alone else None)
    for name in ACCEPTED if verb.common_settings else ():
        alone = name in SWITCHES or (name in RENAMED and may_stand_alone(RENAMED[name], verb.flags[RENAMED[name]]))
        parser.add_argument(f"--{name}", nargs="?" if alone else None, const=" true" if alone else None)
    try:
        flags, words = parser.parse_known_args(_normalised(arguments, verb))
    except argparse.ArgumentError as error:
        raise InputError(f"{error.argument_name} needs a value, as in {error.argument_name} VALUE.") from None
    return [word[1:] for word in words], in_our_names({name: value[1:] for name, value in vars(flags).items()})


def _normalised(arguments: list[str], verb: Verb) -> list[str]:
    """Flags under their full names. A value gets a leading space, or argparse would take `-1e-3` for a flag."""
    parts = {at: each.lstrip("-").partition("=") for at, each in enumerate(arguments) if _FLAG.match(each)}
    names = full_names((typed for typed, _, _ in parts.values()), verb.flags)
    flags = {
        at: f"--{name}" + (f"= {value}" if equals else "")
        for name, (at, (_, equals, value)) in zip(names, parts.items(), strict=True)
    }
    return [flags.get(at, f" {each}") for at, each in enumerate(arguments)]


def _train(**flags: str) -> None:
    results = api.main(**flags)
    if is_first_process():
        print(summary_text(results), flush=True)
        if "upload_error" in results:
            raise TrainingError(results["upload_error"])


def _sweep(**flags: str) -> None:
    results = api.sweep(_own_options(SweepSettings, flags), **flags)
    if is_first_process():
        print(sweep_text(results))


def _serve(**flags: str) -> None:
    from finetune.commands.serve import serve

    serve(validated(ServeSettings, flags))


def _plan(**flags: str) -> None:
    options = _own_options(PlanSettings, flags)
    if is_first_process():
        with redirect_stdout(sys.stderr):  # a custom dataset may print
            plan = api.plan(options, **flags)
        if options.as_json:
            print(json.dumps(plan))
        else:
            Console(highlight=False, soft_wrap=True).print(plan_text(plan))


def _evaluate(**flags: str) -> None:
    options = _own_options(EvaluateSettings, flags)
    with redirect_stdout(sys.stderr):
        results, write_failure = api.evaluate(options, **flags)
    if is_first_process():
        print(json.dumps(results) if options.as_json else scores_text(results), flush=True)
        if write_failure:
            raise TrainingError(write_failure)


def _generate(**flags: str) -> None:
    api.generate(_own_options(GenerateSettings, flags), **flags)


def _report(*folders: str, **flags: str) -> None:
    from finetune.tracking.report import write_report

    print(printable(str(write_report(folders, validated(ReportSettings, flags).output))))


def _check(**flags: str) -> None:
    api.check(validated(CheckSettings, flags))


def _own_options(schema: type[S], flags: dict[str, str]) -> S:
    """Takes them out of the flags."""
    own = [field.alias or name for name, field in schema.model_fields.items()]
    return validated(schema, {name: flags.pop(name) for name in own if name in flags})


def _export(**flags: str) -> None:
    folder = export_run(validated(ExportSettings, flags))
    if is_first_process():
        print(printable(str(folder)))


_RUNNERS: dict[str, Callable[..., None]] = {
    "train": _train,
    "plan": _plan,
    "sweep": _sweep,
    "serve": _serve,
    "evaluate": _evaluate,
    "generate": _generate,
    "export": _export,
    "report": _report,
    "check": _check,
}
