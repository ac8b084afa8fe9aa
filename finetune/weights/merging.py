"""Merging LoRA adapters into the weights that they adapt, which gives the plain model's names back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune.errors import InputError
from finetune.weights.lazy import Lazy, Plan, rows_per_block
from finetune.weights.names import unwrapped, without_wrappers

_ADAPTER_TENSOR = re.compile(r"(^|\.)lora_(embedding_)?[AB]\.")


@dataclass(frozen=True)
class Update:
    """`scale * B @ A`, or its transpose, is added to a weight."""

    a: str
    b: str
    scale: float
    transposed: bool


def plain_name(name: str) -> str:
    """The name that one of a peft model's base tensors has without the adapter."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def lora_updates(model: nn.Module) -> dict[str, list[Update]]:
    """What the forward pass of each adapted layer on this rank adds to its weight, by the weight's name."""
    updates = {}
    for path, layer in unwrapped(model).named_modules():
        name = without_wrappers(path)
        if kind := _unsupported(layer):
            raise InputError(
                f"Cannot merge {name or 'the adapter'}: it uses {kind}, and only plain LoRA is supported. "
                "Merge it with peft's merge_and_unload instead."
            )
        if isinstance(layer, LoraLayer):
            active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
            updates[f"{name}.base_layer.weight"] = [_update(name, layer, one) for one in active if one in layer.r]
    return updates


def _unsupported(layer: nn.Module) -> str | None:
    if isinstance(layer, PeftModel) and layer.active_peft_config.is_prompt_learning:
        return "prompt learning"
    if not isinstance(layer, LoraLayer):
        is_peft = isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
        return f"{type(layer).__module__}.{type(layer).__name__}" if is_peft else None
    base = layer.get_base_layer()
    if layer.lora_variant:
        return type(next(iter(layer.lora_variant.values()))).__name__
    if any(layer.lora_bias.values()):
        return "lora_bias"
    if not isinstance(base, nn.Linear | nn.Embedding | Conv1D) or hasattr(layer, "parameter_name"):
        return f"a layer of the kind {type(base).__name__}"
    return "quantised weights" if base.weight.element_size() < 2 or hasattr(base.weight, "quant_state") else None


def _update(name: str, layer: LoraLayer, adapter: str) -> Update:
    scale = float(layer.scaling[adapter])
    if adapter in layer.lora_embedding_A:
        return Update(f"{name}.lora_embedding_A.{adapter}", f"{name}.lora_embedding_B.{adapter}", scale, True)
    transposed = isinstance(layer.get_base_layer(), Conv1D)
    return Update(f"{name}.lora_A.{adapter}.weight", f"{name}.lora_B.{adapter}.weight", scale, transposed)


def merged(plan: Plan, updates: Mapping[str, list[Update]], dtype: torch.dtype | None = None) -> Plan:
    """The sums are made in fp32 and rounded once: to `dtype`, or else to each weight's own."""
    if not updates:
        return plan
    plain = {}
    for name, lazy in plan.items():
        if adding := updates.get(name):
            factors = [plan[factor] for update in adding for factor in (update.a, update.b)]
            meta = lazy.meta.to(dtype or lazy.meta.dtype)
            plain[plain_name(name)] = Lazy(meta, partial(_add, adding, meta.dtype), (lazy, *factors))
        elif not _ADAPTER_TENSOR.search(name):
            plain[plain_name(name)] = lazy
    return plain


def _add(updates: list[Update], dtype: torch.dtype, weight: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(weight, dtype=dtype)
    wide, rows = torch.promote_types(weight.dtype, torch.float32), rows_per_block(weight)
    with torch.autocast(weight.device.type, enabled=False):
        for start in range(0, len(weight), rows):
            block = weight[start : start + rows].to(wide)
            for update, a, b in zip(updates, factors[::2], factors[1::2], strict=True):
                left, right = (a.T, b.T) if update.transposed else (b, a)
                block = block + (left[start : start + rows].to(wide) @ right.to(wide)) * update.scale
            result[start : start + rows] = block
    return result
