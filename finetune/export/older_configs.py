"""A config's keys as transformers 4 spells them. It, and servers built on it, would silently take their defaults."""

import json
from pathlib import Path
from typing import Any


def add_version_4_keys(path: Path) -> None:
    config = json.loads(path.read_text(encoding="utf-8"))
    for part in (config, config.get("text_config") or {}):
        part |= _of_rope(part)
        if part.get("model_type") == "qwen3_moe" and "num_local_experts" in part:
            part["num_experts"] = part["num_local_experts"]
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _of_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope, keys = dict(config.get("rope_parameters") or {}), {}
    if config.get("model_type") == "gemma3_text" and "full_attention" in rope:
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if config.get("model_type") in ("gemma3_text", "olmo3") and "full_attention" in rope:
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return {}
    keys["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if rope.get("rope_type", "default") == "default":
        return keys
    if config.get("model_type") == "phi3" and rope["rope_type"] == "longrope":  # which accepts no other spelling
        keys["original_max_position_embeddings"] = rope.pop("original_max_position_embeddings")
        rope["type"] = rope.pop("rope_type")
    return keys | {"rope_scaling": rope}
