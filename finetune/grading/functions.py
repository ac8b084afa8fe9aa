"""Calling a function that scores completions, as TRL calls a reward: `f(prompts, completions, **columns)`."""

import asyncio
import copy
import difflib
import functools
import inspect
import math
import os
import reprlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.answer_settings import function_name
from finetune.config.dataset_names import exists, expanded, split_function
from finetune.errors import InputError, TrainingError
from finetune.user_code import beside, explained, failure_in, failure_of, run_file


class Answered(NamedTuple):
    place: str  # of the row
    columns: Mapping[str, Any]  # with `prompt`, as text or as messages
    text: str
    tokens: list[int]


class Grade(NamedTuple):
    value: float | None  # None: the function does not apply to this row
    extras: dict[str, Any]  # what it handed to `log_extra` for this completion
    logged: dict[str, float]  # and to `log_metric` in the same call


class _Fault(Exception):
    pass


class ScoringFunction:
    def __init__(self, function: Callable[..., Any], kind: str, name: str = "", file: Path | None = None) -> None:
        """`kind` is what messages call it."""
        self.name = name or function_name(function)
        self.scores_each = True  # until a metric returns one number for all
        self._function, self._kind, self._file = function, kind, file
        if hasattr(function, "state_dict"):
            raise InputError(f"--{kind} takes functions, and {self.name} is a model. Give a function that calls it.")
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    def __call__(self, answered: Sequence[Answered], columns: Collection[str], state: Any) -> list[Grade]:
        """`columns` are those of all rows. `state` becomes `trainer_state`."""
        try:
            return self._grades(answered, columns, state) if answered else []
        except _Fault as fault:
            culprit, finding = self._culprit(answered, columns, state, fault)
            places = list(dict.fromkeys(each.place for each in answered))
            where = f"{places[0]} and {len(places) - 1} more" if len(places) > 1 else places[0]
            where = f"{culprit.place}, for the completion {culprit.text[:200]!r}" if culprit else where
            raise TrainingError(f"The {self._kind} {self.name} failed on {where}. {finding}") from fault.__cause__

    def _culprit(
        self, answered: Sequence[Answered], columns: Collection[str], state: Any, fault: _Fault
    ) -> tuple[Answered | None, str]:
        """An exception does not say which completion it met, so each is tried alone."""
        finding, *known = fault.args
        for each in answered if fault.__cause__ else ():
            try:
                self._grades([each], columns, state)
            except _Fault as own:
                if own.args[0] == finding:
                    return each, finding
        return next(iter(known), None), finding

    def _grades(self, answered: Sequence[Answered], columns: Collection[str], state: Any) -> list[Grade]:
        extras: dict[str, Sequence[Any]] = {}
        logged: dict[str, float] = {}
        reporting = {
            "trainer_state": state,
            "log_extra": lambda column, values: extras.update({str(column): list(values)}),
            "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        }
        arguments = self._taken(_arguments(answered, columns) | reporting, columns)
        try:
            with beside(self._file) if self._file else nullcontext():
                returned = self._function(**arguments)
                if inspect.iscoroutine(returned):
                    returned = asyncio.run_coroutine_threadsafe(returned, _event_loop(os.getpid())).result()
        except (Exception, SystemExit) as error:
            failure = failure_in(str(self._file), error) if self._file else failure_of(self._function, error)
            raise _Fault(f"{failure}\nCorrect the function, or the row.") from error
        if self._kind == "metric" and (isinstance(returned, int | float) or getattr(returned, "ndim", None) == 0):
            returned, self.scores_each = [returned] * len(answered), False
        finite = {name: value for name, value in logged.items() if math.isfinite(value)}
        return [
            Grade(value, {name: own[at] for name, own in extras.items() if len(own) == len(answered)}, finite)
            for at, value in enumerate(_numbers(returned, answered))
        ]

    def _taken(self, arguments: dict[str, Any], columns: Collection[str]) -> dict[str, Any]:
        """A function without `**kwargs` gets only what it names."""
        for each in self._named:
            if each.name not in arguments and each.default is each.empty:
                remedy = "Name that column with --response_column." if each.name == "answer" else "Rename one of them."
                raise InputError(
                    f"The {self._kind} {self.name} takes {each.name}, and the data has no such column. It is called "
                    f"with {', '.join(['prompts', 'completions', 'completion_ids', *columns])}. {remedy}"
                )
        named = {each.name for each in self._named}
        return {name: value for name, value in arguments.items() if self._takes_any or name in named}


def _arguments(answered: Sequence[Answered], columns: Collection[str]) -> dict[str, Any]:
    """Copies, since a function may change what it is given."""
    rows = [copy.deepcopy(each.columns) for each in answered]
    return {
        **{name: [row.get(name) for row in rows] for name in columns},
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            each.text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": each.text}]
            for each, row in zip(answered, rows, strict=True)
        ],
        "completion_ids": [list(each.tokens) for each in answered],
    }


def _numbers(returned: Any, answered: Sequence[Answered]) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(answered):
        found = f"a list of {len(values)}" if isinstance(values, list | tuple) else reprlib.repr(values)
        raise _Fault(f"It returned {found} for {len(answered)} completions. Return a list with a number for each.")
    numbers = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for number, each in zip(numbers, answered, strict=True):
        if number is not None and not (hasattr(number, "__float__") and math.isfinite(number)):
            remedy = "Return a finite number, or None where the function does not apply."
            raise _Fault(f"It returned {reprlib.repr(number)}. {remedy}", each)
    return [None if number is None else float(number) for number in numbers]


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for good, since clients bind to it. It has its own thread, since a notebook's already runs a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def load_functions(
    given: Sequence[Any], kind: str, names: Collection[str], built_in: Callable[[str], Callable[..., Any]]
) -> list[ScoringFunction]:
    """For callables, built-in names and `path.py:function`. Each file is run once, and no two get the same name."""

    module_of = functools.cache(functools.partial(_module, kind))

    def loaded(entry: Any) -> ScoringFunction:
        if callable(entry):
            return ScoringFunction(entry, kind)
        if entry in names:
            return ScoringFunction(built_in(entry), kind, entry)
        function, name, path = _in_file(entry, kind, names, module_of)
        return ScoringFunction(function, kind, name, path)

    functions, taken = list(map(loaded, given)), set[str]()
    for number, function in enumerate(functions, 1):
        function.name += f"_{number}" if function.name in taken else ""
        taken.add(function.name)
    return functions


def load_function(entry: Any, flag: str) -> Any:
    return entry if callable(entry) else _in_file(entry, flag, (), functools.partial(_module, flag))[0]


def _in_file(entry: str, flag: str, names: Collection[str], module_of: Callable[[Path], Any]) -> tuple[Any, str, Path]:
    file, name = split_function(entry, flag)
    if not (exists(file) and (path := expanded(file).absolute()).is_file()):
        nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(entry, names, n=1))
        others = f", or one of: {', '.join(names)}" if names else ""
        raise InputError(f"--{flag} {entry} names no file.{nearest} Give path.py:function{others}.")
    if not callable(function := getattr(module_of(path), name, None)):
        raise InputError(f"{file} has no function {name}. Give --{flag} {file}:NAME, with the name of yours.")
    return function, name, path


def _module(flag: str, path: Path) -> Any:
    with explained(path):
        return run_file(path, f"finetune_{flag}_{path.stem}")
