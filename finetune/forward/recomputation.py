"""Activation checkpointing: which layers a micro-batch recomputes, and where their inputs wait until then."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from finetune.errors import InputError
from finetune.forward.execution import Execution
from finetune.forward.offloading import HostStore
from finetune.private_apis import CHECKPOINT_FUNCTION


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`checkpoint`, with the same dropout both times on any device. torch's own does not restore MPS's generator."""
    device = next(each.device for each in arguments if isinstance(each, Tensor))

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), DrawingAgain(device)

    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class DrawingAgain:
    """Gives the generator the state that it had when this was made. It can be entered for each backward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._first = device, _random_state(device)

    def __enter__(self) -> None:
        self._latest = _random_state(self._device)
        _set_random_state(self._first, self._device)

    def __exit__(self, *_: object) -> None:
        _set_random_state(self._latest, self._device)


def checkpoint_activations(transformer: PreTrainedModel, execution: Execution) -> None:
    # transformers renamed this method within the range of versions that we admit.
    enable = getattr(transformer, "activation_checkpointing_enable", transformer.gradient_checkpointing_enable)
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"{error} Add --activation_checkpointing false.") from error
    for module in transformer.modules():
        if hasattr(module, CHECKPOINT_FUNCTION):
            setattr(module, CHECKPOINT_FUNCTION, recomputed)
    # The first ones: by the time that they are recomputed, the later layers' activations are gone.
    decoder = transformer.get_decoder()
    layers: list[Any] = [layer for layer in decoder.modules() if isinstance(layer, GradientCheckpointingLayer)]
    saving = HostStore().saving if execution.offloads_activations else nullcontext
    for number, layer in enumerate(layers):
        longest = execution.longest_kept(number, len(layers))
        layer.gradient_checkpointing = longest is not None
        setattr(layer, CHECKPOINT_FUNCTION, _AsNeeded(longest or 0, saving))


def recompute_short_batches_too(model: nn.Module) -> bool:
    """Otherwise a smaller micro-batch would use the room that it frees. False if this changes nothing."""
    functions = (vars(layer).get(CHECKPOINT_FUNCTION) for layer in model.modules())
    sparing = [each for each in functions if isinstance(each, _AsNeeded) and each.longest_kept]
    for each in sparing:
        each.longest_kept = 0
    return bool(sparing)


def recomputing_every_layer(model: nn.Module) -> AbstractContextManager[None]:
    """For a model in eval mode, where transformers recomputes nothing. Dropout stays off."""
    layers = (layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer))
    return _recomputing_in_eval_mode(dict.fromkeys(layers, recomputed))


def training_mode(model: nn.Module, drops_out: bool) -> AbstractContextManager[None]:
    """Without dropout it is eval mode, in which the layers are still recomputed as in training."""
    model.train(drops_out)
    layers = (layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer) and not drops_out)
    return _recomputing_in_eval_mode(
        {each: getattr(each, CHECKPOINT_FUNCTION) for each in layers if each.gradient_checkpointing}
    )


@contextmanager
def _recomputing_in_eval_mode(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    def in_eval_mode(layer: nn.Module, call: Callable[..., Any], *arguments: Any) -> Any:
        layer.training = False
        try:
            return call(*arguments)
        finally:
            layer.training = True

    def through(layer: nn.Module, call: Callable[..., Any], *arguments: Any) -> Any:
        return functions[layer](partial(in_eval_mode, layer, call), *arguments)

    layers, names = list(functions), ("training", "gradient_checkpointing", CHECKPOINT_FUNCTION)
    before = [{name: vars(layer)[name] for name in names if name in vars(layer)} for layer in layers]
    for layer in layers:
        vars(layer).update(zip(names, (True, True, partial(through, layer)), strict=True))
    try:
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            for name in names:
                del vars(layer)[name]
            vars(layer).update(own)


@dataclass
class _AsNeeded:
    longest_kept: int
    saving: Callable[[], AbstractContextManager[Any]]

    def __call__(self, layer: Callable[..., Any], *arguments: Any) -> Any:
        if arguments[0].shape[:-1].numel() <= self.longest_kept:
            return layer(*arguments)
        with self.saving():
            return recomputed(layer, *arguments)
