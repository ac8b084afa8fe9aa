"""What several runs in one process need not make again, such as the trials of a sweep."""

import gc
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from finetune.config.flags import flat_values
from finetune.config.schema import Settings

T = TypeVar("T")


class Kept:
    """The latest of each kind."""

    def __init__(self, holds_models: bool = False) -> None:
        self.holds_models = holds_models  # which takes a copy of the trained weights' starting values
        self._latest: dict[str, tuple[object, Any]] = {}

    def get(self, kind: str, key: object, make: Callable[[], T]) -> T:
        if kind in self._latest and self._latest[kind][0] != key:
            del self._latest[kind]
            gc.collect()  # before the next takes its memory
        if kind not in self._latest:
            self._latest[kind] = key, make()
        made: T = self._latest[kind][1]
        return made


def values_of(settings: Settings, flags: Iterable[str]) -> dict[str, Any]:
    values = flat_values(settings.model_dump(mode="json"))
    return {flag: values[flag] for flag in flags if flag in values}
