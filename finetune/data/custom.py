"""llama-cookbook's hook: a function of the user's that returns the dataset."""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from finetune.config.data_settings import Recipe
from finetune.config.dataset_names import expanded, split_function
from finetune.data.formats.pairs import MEDIA_COLUMN
from finetune.data.images import COLLATED, IDENTITY, entry_of
from finetune.data.reading.rows import Malformed
from finetune.data.sources import RowsInMemory, each_row
from finetune.data.tokenizing.vision import Media, at_positions
from finetune.errors import InputError
from finetune.user_code import explained, run_file

_MODULE_NAME = "finetune_custom_dataset"
_TEXT_KEYS = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}


class CustomDataset:
    def __init__(self, recipe: Recipe, processor: Any, sees_images: bool) -> None:
        """`processor` is the tokenizer, or a vision model's processor."""
        self._config = SimpleNamespace(dataset="custom_dataset", **recipe.model_dump())
        self._config.data_path = recipe.data_path or ""
        file, self._function = split_function(self._config.file)
        self._path, self._processor, self._sees_images = expanded(file).absolute(), processor, sees_images
        self._splits: dict[str, Any] = {}
        with explained(self._path):
            self._module = run_file(self._path, _MODULE_NAME)
            make_collator = getattr(self._module, "get_data_collator", None)
            self._collate = make_collator(processor) if make_collator else None
        if not callable(getattr(self._module, self._function, None)):
            raise InputError(
                f"{file} has no function {self._function}. Define {self._function}(dataset_config, tokenizer, split)."
            )

    def split(self, name: str) -> RowsInMemory:
        self._dataset(name)  # now, since it may add tokens
        return RowsInMemory(f"{self._path.name} ({name})", self._rows(name))

    def media(self, entry: bytes, tokens: list[int]) -> Media:
        """Collates the row again, since its pixels were not kept."""
        name, index = json.loads(entry[IDENTITY.stop :])
        with explained(self._path):
            batch = self._collated(self._dataset(name)[index], index)
        real = torch.as_tensor(batch["attention_mask"][0]).bool() if "attention_mask" in batch else slice(None)
        if torch.as_tensor(batch["input_ids"][0])[real].tolist() != tokens:
            raise Malformed("the collator gives other tokens than at the start", "Make the dataset's order fixed.")
        media = {key: torch.as_tensor(value) for key, value in batch.items() if key not in _TEXT_KEYS}
        return at_positions(media, real)

    def _dataset(self, name: str) -> Any:
        if name not in self._splits:
            with explained(self._path), _seeded(0):
                dataset = getattr(self._module, self._function)(self._config, self._processor, name)
            if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__len__")):
                raise InputError(f"{self._function} returned {type(dataset).__name__} for {name}. Return a dataset.")
            self._splits[name] = dataset
        return self._splits[name]

    def _rows(self, name: str) -> Iterator[Any]:
        dataset = self._dataset(name)
        with explained(self._path):
            if self._collate is None:
                yield from each_row(dataset)
                return
            rows = map(dataset.__getitem__, range(len(dataset))) if hasattr(dataset, "__len__") else dataset
            for index, row in enumerate(rows):
                batch = self._collated(row, index)
                cells = {key: batch[key] for key in ("input_ids", "attention_mask", "labels") if key in batch}
                if others := sorted(set(batch) - _TEXT_KEYS):
                    self._check_media(others, dataset)
                    pixels = b"".join(torch.as_tensor(batch[key]).float().numpy().tobytes() for key in others)
                    cells[MEDIA_COLUMN] = entry_of(COLLATED, pixels, json.dumps([name, index]).encode())
                yield cells

    def _collated(self, row: Any, index: int) -> Mapping[str, Any]:
        assert self._collate is not None
        with _seeded(index):
            return {key: value for key, value in self._collate([row]).items() if value is not None}

    def _check_media(self, keys: list[str], dataset: Any) -> None:
        if not self._sees_images:
            raise InputError(f"The collator returns {', '.join(keys)}, which a text model cannot use. Leave them out.")
        if not hasattr(dataset, "__len__"):
            raise InputError(f"Images are loaded by their row's index. Make {self._function} return a list or Dataset.")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Random choices come out the same on every rank and in every call, and leave training's own alone."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
