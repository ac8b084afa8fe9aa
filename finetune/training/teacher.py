"""The teacher in distillation. Its layers may be sharded. Each process holds its head whole."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.build import build_model, choose_method
from finetune.config.schema import Settings
from finetune.data.micro_batches import Share
from finetune.data.samples import Samples
from finetune.errors import InputError
from finetune.forward.base import StockForward
from finetune.forward.execution import inference_execution
from finetune.forward.self_check import choose_forward
from finetune.model.architectures import splits_tokens, transformer_of
from finetune.model.precision import Precision
from finetune.objectives.scoring import by_target
from finetune.parallel.context import context_group
from finetune.parallel.world import World


class LoadedTeacher:
    def __init__(
        self,
        settings: Settings,
        config: PretrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        samples: Samples,
        dtype: torch.dtype,
        world: World,
    ) -> None:
        device, precision = world.device, Precision(dtype, dtype)
        unsplit = replace(world, tensor_size=1, stages=1, context_size=1)
        self._world = unsplit if settings.enable_fsdp else World(0, 1, device)
        context = context_group(world) if splits_tokens(settings, config) else None
        adapter, execution = choose_method(settings, config), inference_execution(settings, config, device)
        model = build_model(settings, config, adapter, tokenizer, precision, self._world, execution).model
        model.requires_grad_(False)
        self._forward = choose_forward(
            model, model, precision, samples, settings.context_length, execution, self._world, None, context
        )
        head = transformer_of(model).get_output_embeddings()
        after_head = StockForward(model, model, precision).after_head(device)
        if after_head is None or (settings.enable_fsdp and not isinstance(head, nn.Linear)):
            raise InputError(
                f"The logits of --teacher_model {settings.model_name} do not come from a plain head, so they cannot be "
                "made in chunks. If it has an adapter, merge that with `finetune export`. Or choose another teacher."
            )
        self._after_head = after_head
        self._head: Any = head
        if settings.enable_fsdp:
            self._head = partial(functional.linear, weight=_whole(head.weight, device), bias=_whole(head.bias, device))

    def states(self, share: Share) -> dict[int, Tensor]:
        return by_target(self._forward.target_states, self._forward, self._world, share)

    def logits(self, states: Tensor) -> Tensor:
        return self._after_head(self._head(states).float())


def _whole(tensor: Any, device: torch.device) -> Any:
    return tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
