"""A model's tensors by the names they have without torch's wrappers."""

import re

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def unwrapped(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def stored_adapter_name(name: str) -> str:
    """peft leaves the adapter's own name out of its file."""
    name = name.replace(".modules_to_save.default.", ".").replace("magnitude_vector.default.weight", "magnitude_vector")
    return re.sub(r"(\.lora_\w+|\.trainable_tokens_delta)\.default\b", r"\1", name)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and saved buffers. Tied names give the same object."""
    entries = unwrapped(model).state_dict(keep_vars=True).items()
    return {without_wrappers(name): tensor for name, tensor in entries if isinstance(tensor, torch.Tensor)}
