"""A model and a tokenizer that are already loaded.

Resuming and exporting need them as files. Those that they came from serve if they still hold the same, and otherwise a
copy goes into the run's folder.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.config.load import changed
from finetune.config.schema import Settings
from finetune.data.cache import digest
from finetune.errors import InputError, first_line
from finetune.files import flush_files, publish_folder, staging_in
from finetune.model.loading import load_config, quiet_transformers, saved_tokenizer
from finetune.model.meta_loading import InModelsForm, empty_model, match_weights, open_weights, whole_tensor
from finetune.tracking.console import muted

log = logging.getLogger(__name__)

_OF_LOADING = ("_name_or_path", "dtype", "use_cache", "transformers_version")


def as_files(settings: Settings, model: Any, tokenizer: Any, folder: Path) -> dict[str, str]:
    """The settings that name them."""
    names = {}
    if model is not None:
        _check_plain(model)
        origin = str(model.name_or_path)
        is_stored = _holds(settings, origin, model)
        names["model_name"] = origin if is_stored else _saved(model, "model", _content(model), folder)
        if tokenizer is None and not (is_stored or settings.tokenizer_name):
            if not origin:
                raise InputError("The model was not loaded from anywhere that has a tokenizer. Give one as tokenizer.")
            names["tokenizer_name"] = origin
    if tokenizer is not None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"tokenizer is a {type(tokenizer).__name__}. Give one that AutoTokenizer loads.")
        if not _is_true(
            lambda: _rules(saved_tokenizer(names.get("model_name", settings.model_name), settings)) == _rules(tokenizer)
        ):
            names["tokenizer_name"] = _saved(tokenizer, "tokenizer", iter([_rules(tokenizer)]), folder)
    return names


def _check_plain(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise InputError(
            "The model has an adapter already. Give the plain model with peft_config, or a saved adapter as "
            "from_peft_checkpoint."
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"model is a {type(model).__name__}. Give one that AutoModelForCausalLM loads.")
    if getattr(model, "is_quantized", False):
        raise InputError('The model is quantised. Give its name as model_name, with quantization="4bit" or "8bit".')
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("Some of the model's weights are not in memory. Give its name as model_name.")


def _is_true(comparison: Callable[[], bool]) -> bool:
    with suppress(InputError), muted(logging.WARNING):  # there may be no such files
        return comparison()
    return False


def _holds(settings: Settings, origin: str, model: PreTrainedModel) -> bool:
    def compare() -> bool:
        stored = changed(settings, {"model_name": origin, "batching_strategy": "padding", "rope_scaling": None})
        config = load_config(stored)
        if _of_architecture(config.to_dict()) != _of_architecture(model.config.to_dict()):
            return False
        empty, tensors = empty_model(stored, config, model.dtype), model.state_dict()
        source = InModelsForm(open_weights(stored), empty, origin)
        names = match_weights(empty, source, origin)
        return tensors.keys() == empty.state_dict().keys() and all(
            torch.equal(tensors[own].cpu(), whole_tensor(source, name, tensors[own].dtype))
            for own, name in names.items()
        )

    return bool(origin) and _is_true(compare)


def _of_architecture(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _of_architecture(value) for key, value in config.items() if key not in _OF_LOADING}


def _content(model: PreTrainedModel) -> Iterator[Any]:
    yield str(_of_architecture(model.config.to_dict()))
    for tensor in model.state_dict().values():
        yield tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _rules(tokenizer: PreTrainedTokenizerBase) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return str(
        [backend.to_str() if backend else tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template]
    )


def _saved(loaded: Any, kind: str, content: Iterator[Any], folder: Path) -> str:
    """Named by its content, so that it never replaces what an earlier attempt started from."""
    path = folder.absolute() / f"base-{kind}-{digest(content)[:12]}"
    try:
        if not path.exists():
            log.info(f"No files hold this {kind} as it is now, so a copy goes to {path}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with staging_in(path.parent) as staging, quiet_transformers():
                loaded.save_pretrained(staging)
                flush_files(staging)
                publish_folder(staging, path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot save the {kind} to {path}: {first_line(error)}") from error
    return str(path)
