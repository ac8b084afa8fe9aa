"""Finding chat tokens that a base model never saw. With their rows frozen by LoRA, it could not learn to stop."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import torch
from safetensors import safe_open
from torch.nn import functional
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

from finetune.config.schema import Settings
from finetune.data.prompt_format import PromptFormat, token_ids
from finetune.model.architectures import embedding_rows, vocabulary_size
from finetune.model.hub import loading
from finetune.model.loading import model_files, model_location

_ENDS = ("embed_tokens", "lm_head")
_ORDINARY_ROWS = 256
# Tokens that training never saw have decayed to nothing, or have all been pushed the same way.
_VANISHED = 0.01  # of an ordinary row's norm
_SAME, _ALIKE = 0.99999, 0.99  # cosine


def untrained_chat_tokens(
    used: Collection[int],
    prompt_format: PromptFormat,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    settings: Settings,
) -> set[int]:
    """Those of the `used` tokens that an adapter has to learn from nothing."""
    if not (used and settings.use_peft):
        return set()
    text_config = config.get_text_config()
    stops = set(token_ids(text_config.eos_token_id))
    with suppress(OSError):
        stops.update(token_ids(GenerationConfig.from_pretrained(model_location(settings)).eos_token_id))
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


def _rows_of(tokens: list[int], settings: Settings) -> Iterator[tuple[torch.Tensor, float]]:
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
