"""Exact, fast and forthcoming fine-tuning for Llama-family models."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import TYPE_CHECKING

from finetune.api import load, main, prepare

if TYPE_CHECKING:
    import torch

__all__ = ["full_parameters", "load", "main", "prepare"]


def full_parameters(
    model: "torch.nn.Module",
    rules: Iterable[str] | str | PathLike[str] | None = None,
    memory_growth_threshold: int = 2**30,
) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Each of a model's tensors, whole and under its plain name, however the model is spread over the processes.

    All processes call this and iterate equally far, and each gets a copy of every tensor. LoRA adapters are merged.
    `rules` are strings such as `"a, b -> c, axis=1"`, or the `Path` of a file of them. They are checked at once.
    Tensors are gathered as they are needed, about `memory_growth_threshold` bytes at a time.
    """
    from finetune.weights.gather import whole_tensors

    return whole_tensors(model, rules, memory_growth_threshold)
