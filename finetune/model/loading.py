"""Loading a model's config, tokenizer and weights."""

import logging
from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.hub import loading, quiet_transformers

log = logging.getLogger(__name__)


def load_config(settings: Settings) -> PretrainedConfig:
    name = _location(settings.model_name)
    if Path(name, "adapter_config.json").is_file():
        raise InputError(f"{name} holds an adapter, not a whole model. Give its base model as --model_name.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give the folder that save_pretrained wrote, or a Hub id.")
    with loading("config", name):
        config: PretrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    if config.model_type == "mllama" and settings.batching_strategy == "packing":
        raise InputError(f"{name} is a vision model, whose rows cannot be packed. Use --batching_strategy padding.")
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_causal or config.get_text_config() is not config or not getattr(config, "is_decoder", True):
        raise InputError(
            f"{name} is a {config.model_type} model, not a text-only causal language model. "
            "Choose one such as Llama, SmolLM, Qwen or Mistral."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised, and cannot be trained. Give the original model as --model_name.")
    return config


def load_tokenizer(settings: Settings) -> PreTrainedTokenizerBase:
    name = _location(settings.tokenizer_name or settings.model_name)
    with loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, trust_remote_code=settings.trust_remote_code
        )
    # Without its files, transformers may hand back a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer files. Say where they are with --tokenizer_name.")
    return tokenizer


def load_model(settings: Settings, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    name = _location(settings.model_name)
    with loading("weights", name):
        model: PreTrainedModel
        model, found = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code, output_loading_info=True
        )
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"The files of {name} lack {len(missing)} of its weights, such as {missing[0]}, which would start random. "
            "Download or save the model again."
        )
    if unused := sorted(found["unexpected_keys"]):
        log.warning(f"{len(unused)} weights in the files of {name} are not part of the model, such as {unused[0]}.")
    return model


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Make the model know all the tokenizer's tokens, and stop at its end token. True if the embeddings grew."""
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
    if tokenizer.eos_token_id not in stops:
        model.generation_config.eos_token_id = [*stops, tokenizer.eos_token_id]
    rows = model.config.vocab_size
    if len(tokenizer) <= rows:
        return False
    log.warning(f"The tokenizer has {len(tokenizer):,} tokens and the model {rows:,}, so the embeddings grow.")
    with quiet_transformers():
        model.resize_token_embeddings(len(tokenizer))
    return True


def _location(name: str) -> str:
    """A Hub id as it is, and a folder by a path that an adapter's config can name from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name
