"""llama-cookbook's hook: a function of the user's that returns the dataset."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.config.data_settings import Recipe
from finetune.config.sources import expanded, split_function
from finetune.data.sources import Rows, each_row
from finetune.errors import InputError, first_line

_MODULE_NAME = "finetune_custom_dataset"
_TEXT_KEYS = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}


class CustomDataset:
    def __init__(self, recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config = SimpleNamespace(dataset="custom_dataset", **recipe.model_dump())
        self._config.data_path = recipe.data_path or ""
        file, self._function = split_function(self._config.file)
        self._path, self._tokenizer = expanded(file).absolute(), tokenizer
        with self._explained():
            self._module = self._imported()
        if not callable(getattr(self._module, self._function, None)):
            raise InputError(
                f"{file} has no function {self._function}. Define {self._function}(dataset_config, tokenizer, split)."
            )

    def split(self, name: str) -> Rows:
        with self._explained():
            dataset = getattr(self._module, self._function)(self._config, self._tokenizer, name)
            make_collator = getattr(self._module, "get_data_collator", None)
            collate = make_collator(self._tokenizer) if make_collator else None
        if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__len__")):
            raise InputError(f"{self._function} returned {type(dataset).__name__} for {name}. Return a dataset.")
        return Rows(f"{self._path.name} ({name})", self._rows(dataset, collate))

    def _rows(self, dataset: Any, collate: Any) -> Iterator[Any]:
        with self._explained():
            for row in each_row(dataset):
                yield _text_only(collate([row])) if collate else row

    def _imported(self) -> ModuleType:
        loader = importlib.machinery.SourceFileLoader(_MODULE_NAME, str(self._path))
        spec = importlib.util.spec_from_loader(_MODULE_NAME, loader)
        assert spec is not None
        module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
        # Not through the bytecode cache, which misses an edit made within a second.
        exec(compile(self._path.read_bytes(), self._path, "exec"), vars(module))
        return module

    @contextmanager
    def _explained(self) -> Iterator[None]:
        sys.path.append(str(self._path.parent))  # for the modules beside it
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(self._path)]
            raise InputError(
                f"{self._path}{lines[-1] if lines else ''}: {type(error).__name__}: {first_line(error)}"
            ) from error
        finally:
            sys.path.remove(str(self._path.parent))


def _text_only(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    if others := sorted(set(batch) - _TEXT_KEYS):
        raise InputError(f"The collator returns {', '.join(others)}, which a text model cannot use. Leave them out.")
    return batch
