"""Training single tokens' rows beside a LoRA adapter: added tokens, and chat tokens that a base model never saw."""

import copy
import logging
from collections.abc import Collection, Iterator
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import TrainableTokensWrapper
from safetensors import safe_open
from torch import nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config.schema import LoadingSettings
from finetune.data.micro_batches import sent
from finetune.data.prompt_format import PromptFormat, token_ids
from finetune.errors import InputError
from finetune.model.architectures import embedding_rows, skeleton, vocabulary_size
from finetune.model.loading import loading, model_files, model_location, own_stop_tokens

log = logging.getLogger(__name__)


_ENDS = ("embed_tokens", "lm_head")
_ORDINARY_ROWS = 256
# Tokens that training never saw have decayed to nothing, or have all been pushed the same way.
_VANISHED = 0.01  # of an ordinary row's norm
_SAME, _ALIKE = 0.99999, 0.99  # cosine


def with_token_rows(
    adapter: PeftConfig,
    untrained: Collection[int],
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    settings: LoadingSettings,
) -> PeftConfig:
    """The adapter that also trains the added and the untrained tokens, in each end that it would leave frozen."""
    held = _held_rows(adapter)
    check_rows_exist(adapter, tokenizer)
    vocabulary = tokenizer.get_vocab()  # built anew at each call
    added = [vocabulary[token] for token in settings.add_tokens or ()]
    tokens = sorted({*added, *untrained} - held)
    if not tokens:
        return adapter
    model = skeleton(config, settings.trust_remote_code)
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    frozen = [names[end] for end in (embedding, head) if not _trains(adapter, names[end])]
    if not frozen:
        return adapter

    spelled = ", ".join(tokenizer.convert_ids_to_tokens(tokens))
    # peft gives a tied head the embedding's rows, and cannot if the head has an adapter of its own.
    half_tied = embedding.weight is head.weight and frozen == [names[embedding]]
    if obstacle := _obstacle(adapter, settings, half_tied):
        other_way = "Or use the model's instruct version, or --chat_template plain." if set(untrained) - held else ""
        raise InputError(f"{settings.model_name} was never trained on {spelled}, and {obstacle} {other_way}".strip())
    log.info(f"{settings.model_name} was never trained on {spelled}, so those tokens' rows train with the adapter.")
    with_rows: Any = copy.deepcopy(adapter)
    with_rows.trainable_token_indices = dict.fromkeys(frozen, tokens)
    return with_rows  # type: ignore[no-any-return]


def check_rows_exist(adapter: PeftConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    if (last := max(_held_rows(adapter), default=0)) >= len(tokenizer):
        raise InputError(
            f"The adapter has a row for token {last:,}, and the tokenizer has only {len(tokenizer):,} tokens. "
            "Give the tokenizer that it was trained with as --tokenizer_name."
        )


def has_unsaved_rows(model: PreTrainedModel, stored_rows: int, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the embeddings grew by rows that are neither in the base model's files nor the adapter's own."""
    never_read = getattr(tokenizer, "image_token_id", None)  # Gemma 3 1B has the tokenizer of the models that see
    new = set(range(stored_rows, vocabulary_size(model.config))) - {never_read}
    return bool(new) and not all(
        isinstance(end, TrainableTokensWrapper)
        and new <= set(end.token_adapter.token_indices["default"])
        and getattr(end.original_module, "bias", None) is None
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )


def _held_rows(adapter: PeftConfig) -> set[int]:
    indices = getattr(adapter, "trainable_token_indices", None) or []
    return {token for end in (indices.values() if isinstance(indices, dict) else [indices]) for token in end}


def _trains(adapter: PeftConfig, name: str) -> bool:
    if not isinstance(adapter, LoraConfig):
        return False
    is_saved = any(f".{name}".endswith(f".{saved}") for saved in adapter.modules_to_save or ())
    return is_saved or bool(check_target_module_exists(adapter, name))


def _obstacle(adapter: PeftConfig, settings: LoadingSettings, half_tied: bool) -> str | None:
    if settings.from_peft_checkpoint:
        return "the saved adapter has no rows for them. Merge it with export, and train a new adapter on the result."
    if not isinstance(adapter, LoraConfig):
        return "llama_adapter leaves token embeddings as they are. Use --peft_method lora, which trains those rows."
    if settings.tensor_parallel > 1:
        return (
            "--tensor_parallel cannot train single rows. Use --enable_fsdp in its place, "
            "or add embed_tokens,lm_head to --lora_config.target_modules."
        )
    if half_tied:
        return "the adapter changes only the head of a tied embedding. Name both embed_tokens and lm_head, or neither."
    return None


def has_plain_rows(layer: nn.Module) -> bool:
    """Whether `rows_forward` computes the same as this layer's own."""
    return (
        type(layer) is TrainableTokensLayer
        and type(layer.base_layer) in (nn.Embedding, nn.Linear)
        and getattr(layer.base_layer, "bias", None) is None
        and not (layer.disable_adapters or layer.merged)
        and layer.active_adapters == ["default"]
    )


def rows_forward(layer: TrainableTokensLayer, given: torch.Tensor) -> torch.Tensor:
    """peft copies the whole matrix to put the rows in, and then takes the gradient of all of it."""
    rows, indices = layer.trainable_tokens_delta["default"], layer.token_indices["default"]
    tokens = sent(torch.tensor(indices), given.device)
    output: torch.Tensor = layer.base_layer(given)
    if isinstance(layer.base_layer, nn.Linear):
        return output.index_copy(-1, tokens, functional.linear(given, rows).to(output.dtype))
    is_trained, places = (given[..., None] == tokens).max(-1)
    padding = layer.base_layer.padding_idx
    own_padding = indices.index(padding) if padding in indices else None
    return torch.where(is_trained[..., None], functional.embedding(places, rows, own_padding).to(output.dtype), output)


def untrained_chat_tokens(
    used: Collection[int],
    prompt_format: PromptFormat,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    settings: LoadingSettings,
) -> set[int]:
    """Those of the `used` tokens that the model has to learn from nothing."""
    if not used:
        return set()
    text_config = config.get_text_config()
    stops = own_stop_tokens(settings, config)
    own = stops.union(token_ids(text_config.bos_token_id))
    # An instruct model stops at the template's end token. Its rows may have moved little, and work all the same.
    likeness = _SAME if set(prompt_format.stop_tokens) <= stops else _ALIKE
    untrained = {token for token in used if token >= embedding_rows(config)}
    added = sorted(token for token in tokenizer.get_added_vocab().values() if token < vocabulary_size(config))
    for rows, ordinary_norm in _rows_of(added, settings):
        directions = functional.normalize(rows.double())
        for index, token in enumerate(added):
            if token in used and token not in own:
                has_twin = int((directions @ directions[index] > likeness).sum()) > 1
                if has_twin or rows[index].norm() < _VANISHED * ordinary_norm:
                    untrained.add(token)
    return untrained


def _rows_of(tokens: list[int], settings: LoadingSettings) -> Iterator[tuple[torch.Tensor, float]]:
    """The tokens' rows in each stored end, and the norm of an ordinary row there."""
    for path in model_files(settings):
        if tokens and path.suffix == ".safetensors":
            with loading("weights", model_location(settings)), safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name.endswith(tuple(f"{end}.weight" for end in _ENDS)):
                        stored = file.get_slice(name)
                        size = stored.get_shape()[0]
                        spread = range(0, size, max(size // _ORDINARY_ROWS, 1))
                        rows = torch.cat([stored[row : row + 1] for row in (*tokens, *spread)]).float()
                        yield rows[: len(tokens)], float(rows[len(tokens) :].norm(dim=1).median())
