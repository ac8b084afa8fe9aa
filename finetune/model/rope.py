"""The positions that a model knows, and --rope_scaling, which stretches them."""

import copy
import math
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.errors import InputError
from finetune.model.architectures import text_value

# A stretched config says by how much, so that the same flag on a saved model does not stretch it again.
_APPLIED = "finetune_rope_scaling"
_KINDS = ("default", "yarn", "linear", "llama3", "proportional")


def known_positions(config: PretrainedConfig) -> int | None:
    """YaRN is often added to a config by hand, with max_position_embeddings left as it was."""
    for rope in _of_full_attention(config.get_text_config()):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return round(float(rope["original_max_position_embeddings"] * rope["factor"]))
    return text_value(config, "max_position_embeddings") or None


def covering_factor(config: PretrainedConfig, tokens: int) -> int | None:
    """The least whole --rope_scaling for a sample of this length. None if the model cannot be stretched."""
    positions = known_positions(config)
    if not positions or _obstacle(config):
        return None
    return math.ceil(tokens * _applied(config) / positions)


def stretch_positions(config: PretrainedConfig, factor: float, name: str) -> None:
    """In place. `factor` counts from the model as it was before any --rope_scaling."""
    if obstacle := _obstacle(config):
        raise InputError(
            f"--rope_scaling cannot stretch {name}: {obstacle}. Leave it out, and keep --context_length within the "
            "model's positions, or choose a model that knows more of them."
        )
    if factor != _applied(config):
        _stretch(config.get_text_config(), factor)


def stretched_values(config: PretrainedConfig) -> dict[str, Any]:
    """What a base model's config has to be given, for an adapter that was trained on this one."""
    values = vars(config.get_text_config())
    return {name: values[name] for name in ("max_position_embeddings", "rope_parameters", "head_dim") if name in values}


def lift_length_limit(tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig) -> None:
    """Pipelines and servers truncate to model_max_length."""
    if _applied(config) > 1:
        tokenizer.model_max_length = max(tokenizer.model_max_length, known_positions(config) or 0)


def _stretch(text: PretrainedConfig, factor: float) -> None:
    positions, further = known_positions(text) or 0, factor / _applied(text)
    for rope in _of_full_attention(text):
        if rope["rope_type"] == "default":
            rope.pop("type", None)  # the older spelling, which would contradict
            rope.update(rope_type="yarn", factor=1.0, original_max_position_embeddings=positions)
        # Without a factor, YaRN takes the ratio of the two lengths.
        own = rope.get("factor") or positions / rope.get("original_max_position_embeddings", positions)
        rope["factor"] = own * further
        if rope.get("attention_factor"):  # YaRN's is 0.1 ln(factor) + 1, and OLMo 3 spells it out
            rope["attention_factor"] += 0.1 * math.log(further)
    text.update({"max_position_embeddings": round(positions * further), _APPLIED: factor})
    if vars(text).get("head_dim", 0) is None:  # as in Mixtral, on which transformers' YaRN would fail
        text.head_dim = text.hidden_size // text.num_attention_heads


def _obstacle(config: PretrainedConfig) -> str | None:
    text = config.get_text_config()
    ropes = _of_full_attention(text)
    if not (ropes and known_positions(text)) or getattr(text, "alibi", False):
        return f"this {text.model_type} model has no rotary embedding (RoPE) that its config can scale"
    if others := {rope["rope_type"] for rope in ropes} - set(_KINDS):
        return f"it has {min(others)} RoPE scaling, which cannot be extended by a factor"
    if type(text).validate_rope is not PretrainedConfig.validate_rope:  # a family with rules of its own, such as Phi-3
        _stretch(trial := copy.deepcopy(text), 2 * _applied(text))
        try:
            trial.validate_rope()
        except (ValueError, TypeError):
            return f"transformers has no YaRN for {text.model_type} models"
    return None


def _of_full_attention(text: PretrainedConfig) -> list[dict[str, Any]]:
    """The config's own dicts. A sliding window never sees a greater distance, so its layers need no stretching."""
    rope = getattr(text, "rope_parameters", None) or {}
    if "rope_type" in rope:
        return [rope]
    return [each for layers, each in rope.items() if isinstance(each, dict) and "sliding" not in layers]


def _applied(config: PretrainedConfig) -> float:
    return float(getattr(config.get_text_config(), _APPLIED, 1))
