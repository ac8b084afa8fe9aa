"""A short run through the same code as `train`, and what can be seen of it from outside."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.commands.check.oracle import Tensors
from finetune.commands.train import assemble
from finetune.config.load import load_settings
from finetune.forward.host_embeddings import HostEmbedding
from finetune.tracking.folder import RunFolder
from finetune.weights.gather import Gatherer, default_world
from finetune.weights.quantised import QuantisedLinear


class Trial:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.settings = load_settings(flags)
        with _fallback_warnings() as self._warnings:
            self.run = assemble(self.settings, RunFolder(self.settings))
        self._names = {module: name.rpartition(".")[2] for name, module in self.run.model.named_modules()}
        self._calls: Counter[str] = Counter()
        self._embedded_tokens = self._most_in_mlp = 0
        self._results: dict[str, Any] = {}

    def train(self) -> float:
        """The mean loss. A hook on single modules would keep them off the fast path, so this one is on all."""
        with _fallback_warnings() as warnings, nn.modules.module.register_module_forward_pre_hook(self._count):
            self._results = self.run.train()
        self._warnings += warnings
        return float(self._results["avg_train_loss"])

    def _count(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if name := self._names.get(module):
            self._calls[name] += 1
            self._embedded_tokens += inputs[0].numel() if name == "embed_tokens" else 0
            self._most_in_mlp = max(self._most_in_mlp, inputs[0].shape[:-1].numel() if name == "mlp" else 0)

    def detours(self, tokens: int, unfused: Collection[str]) -> Iterator[str]:
        """How the run went around what it was to show, in which case a right result proves nothing."""
        settings, calls = self.settings, self._calls
        yield from (record.getMessage() for record in self._warnings)
        if default_world().rank == 0:
            execution = json.loads(Path(self._results["output_dir"], "run.json").read_bytes())["execution"]
            if execution["path"] != "fast":
                yield "The run took the stock forward."
            if settings.compile == "true" and not execution["compiled"]:
                yield "Nothing was compiled."
        replaced = {"act_fn", "activation_fn", *["q_proj", "qkv_proj"] * (settings.tensor_parallel == 1)}
        if any(calls[name] for name in replaced.difference(unfused)):
            yield "The layers were not fused."
        if settings.share_prefixes == "true" and self._embedded_tokens > 0.98 * tokens:
            yield "No prefix was shared."
        if settings.recomputation == "true" and calls["self_attn"] <= 2 * calls["embed_tokens"]:
            yield "No layer was recomputed."
        if settings.sequence_tiling == "true" and self._most_in_mlp > settings.micro_batch_tokens:
            yield "No row was cut into tiles."
        if settings.context_parallel > 1 and self._embedded_tokens > 0.9 * tokens:
            yield "No row was split."
        embedding = self.run.model.get_input_embeddings()
        if settings.offload_embeddings == "true" and not isinstance(embedding.forward, HostEmbedding):
            yield "The embedding was not offloaded."
        if settings.quantization and not any(isinstance(module, QuantisedLinear) for module in self._names):
            yield "No layer was quantised."

    def whole(self, of_weight: Callable[[Any], torch.Tensor]) -> Tensors:
        """A tensor for each trained weight, gathered from all ranks."""
        own = {name: of_weight(weight) for name, weight in self.run.model.named_parameters() if weight.requires_grad}
        plan = Gatherer(own, default_world()).plan
        return {name: lazy.make().to("cpu", torch.float32) for name, lazy in plan.items()}

    def moments(self, kind: str) -> Tensors:
        return self.whole(lambda weight: self.run.optimizer.state[weight][kind])

    def first_gradients(self) -> Tensors:
        """As the optimizer took them in, after the sums over ranks and fp16's loss scale."""
        kept = 1 - self.run.optimizer.param_groups[0]["betas"][0]
        return {name: moment / kept for name, moment in self.moments("exp_avg").items()}


@contextmanager
def _fallback_warnings() -> Iterator[list[logging.LogRecord]]:
    """Each fallback announces itself there."""
    logger, handler = logging.getLogger("finetune.forward"), BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
