"""Running a Python file that the user has named, and saying where in it something failed."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.errors import InputError, first_line


def run_file(path: Path, module_name: str) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(module_name, str(path))
    spec = importlib.util.spec_from_loader(module_name, loader)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    # Not through the bytecode cache, which misses an edit made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def beside(path: Path) -> Iterator[None]:
    """The file's neighbours can be imported."""
    sys.path.append(str(path.parent))
    try:
        yield
    finally:
        sys.path.remove(str(path.parent))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        with beside(path):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(failure_in(str(path), error)) from error


def failure_of(function: Callable[..., Any], error: BaseException) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return failure_in(code.co_filename if code else type(function).__name__, error)


def failure_in(file: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == file]
    return f"{file}{lines[-1] if lines else ''}: {type(error).__name__}: {first_line(error)}"
