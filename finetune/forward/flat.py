"""The fast path: samples end to end, attention inside each, and the head on target positions only."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.adapters.token_rows import has_plain_rows, rows_forward
from finetune.data.micro_batches import MicroBatch
from finetune.forward.attention import ATTENTION_NAME, InProgress, SampleLayout, register_attention
from finetune.forward.base import Forward
from finetune.forward.execution import Execution
from finetune.forward.experts import experts_forward
from finetune.forward.flash_attention import has_flash
from finetune.forward.fused_layers import FusedLayers
from finetune.forward.head import AfterHead, OfLogits, in_chunks, summed_log_probs
from finetune.forward.kernels import Kernels
from finetune.forward.lora import draw_masks, forward_replaced, is_plain_lora, lora_forward
from finetune.forward.mixers import in_long_samples, mix_each_sample, mixers_of, rotary_of_each_sample
from finetune.forward.offloading import HostStore
from finetune.forward.own_tokens import OwnTokens, SplitTokens
from finetune.forward.parts import parts_of
from finetune.forward.tiled_layers import Tiles
from finetune.model.architectures import Model, decoder_of, layers_of, rotary_switch, transformer_of, vocabulary_size
from finetune.model.experts import mixtures_of
from finetune.model.loading import quiet_transformers
from finetune.model.precision import Precision
from finetune.parallel.context import ContextGroup
from finetune.parallel.pipeline import StandIn
from finetune.private_apis import attention_name

_FASTER_FORWARDS: list[tuple[Callable[[nn.Module], bool], Callable[[Any, torch.Tensor], torch.Tensor]]] = [
    (is_plain_lora, lora_forward),
    (has_plain_rows, rows_forward),
]


class FlatForward(Forward):
    """It changes this one model's instances, and only while active: between steps, the model is a stock one."""

    name = "fast"

    def __init__(
        self,
        model: Model,
        module: nn.Module,
        precision: Precision,
        execution: Execution,
        after_head: AfterHead | None = None,
        context: ContextGroup | None = None,
    ) -> None:
        super().__init__(model, module, precision)
        self.token_budget, self.least_saving = execution.token_budget, execution.least_saving
        self.kernels = Kernels(execution.compile_cache)
        self.bucketed, self.execution = execution.bucketed, execution
        self._after_head, self._parts = after_head or AfterHead(), parts_of(transformer_of(model))
        self._masked: list[nn.Module] = []
        self._batch, self._context, self._host = InProgress(), context, HostStore()
        self.ranks = context.size if context else 1
        register_attention()

    @contextmanager
    def active(self) -> Iterator[None]:
        transformer = transformer_of(self.model)
        forwards: dict[nn.Module, Callable[..., Any]] = {
            module: partial(forward, module)
            for module in transformer.modules()
            for fits, forward in _FASTER_FORWARDS
            if fits(module) and "forward" not in vars(module)  # a split head has its own
        }
        decoder, layers, self._batch = decoder_of(transformer), layers_of(transformer), InProgress()
        if "fused_layers" not in self.execution.disabled:
            fused = FusedLayers(layers, self._parts, self.kernels, self._precision.compute, self._batch)
            forwards, self._masked = forwards | fused.forwards, fused.adapted
        if "grouped_experts" not in self.execution.disabled:
            forwards |= {each.called: partial(experts_forward, each, True) for each in mixtures_of(decoder)}
        forwards |= {mixer: partial(self._mix, mixer.forward) for mixer in mixers_of(layers)}
        with ExitStack() as restore:
            restore.callback(vars(self._batch).clear)  # it holds the dropout masks
            restore.callback(_set_attention, decoder, attention_name(decoder))
            _set_attention(decoder, ATTENTION_NAME)
            for module, forward in forwards.items():
                restore.enter_context(forward_replaced(module, forward))
            yield

    def _mix(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return mix_each_sample(forward, self._batch.layout.padded(), *arguments, **keywords)

    def _own(self, batch: MicroBatch) -> OwnTokens:
        most = self.token_budget if self.execution.tiles_layers else None
        return SplitTokens(batch, most, self._context) if self._context else OwnTokens(batch, most)

    def uses(self, batch: MicroBatch) -> torch.Tensor:
        return self._own(batch).of_tokens(batch.uses())

    def layouts(self, own: OwnTokens) -> list[SampleLayout]:
        """One for each tile. They share their dropout masks, which so take no memory for further tokens."""
        device, dtype = own.batch.input_ids.device, self._precision.compute
        flash = has_flash(device, dtype) and "flash_attention" not in self.execution.disabled
        return own.layouts(flash, draw_masks(self._masked, max(own.sizes), dtype, device))

    def from_logits(
        self, batch: MicroBatch, function: OfLogits, *beside: torch.Tensor, layouts: Sequence[SampleLayout] = ()
    ) -> torch.Tensor:
        transformer, own = transformer_of(self.model), self._own(batch)
        logits_of, vocabulary = transformer.get_output_embeddings().forward, vocabulary_size(transformer.config)

        def of_rows(rows: torch.Tensor) -> torch.Tensor:
            others = map(own.of_targets, beside)
            return in_chunks(logits_of, rows, own.batch.targets, vocabulary, function, self._after_head, *others)

        return own.to_all_targets(self._with_head(own.batch, of_rows, own=own, layouts=layouts))

    def target_states(self, batch: MicroBatch) -> torch.Tensor:
        own = self._own(batch)
        return own.to_all_targets(self._with_head(own.batch, lambda rows: rows, own=own))

    def summed_log_probs(self, batch: MicroBatch) -> torch.Tensor:
        head, dtype = transformer_of(self.model).get_output_embeddings(), self._precision.compute
        is_plain = type(head).forward is nn.Linear.forward and head.bias is None and "forward" not in vars(head)
        # fp16 needs the loss scale before the gradient is rounded, and the fused head knows no padding among targets.
        can_fuse = is_plain and torch.is_grad_enabled() and dtype != torch.float16 and not self.bucketed
        if not can_fuse or "fused_loss" in self.execution.disabled:
            return super().summed_log_probs(batch)
        scale, cap, own = self._after_head.scale, self._after_head.cap, self._own(batch)

        def of_rows(rows: torch.Tensor) -> torch.Tensor:
            scaled = rows if scale == 1 else rows * scale
            return summed_log_probs(self.kernels, head.weight, scaled.to(dtype), own.batch.targets, cap)

        return own.summed(self._with_head(own.batch, of_rows, own=own))

    def hidden_states(
        self, batch: MicroBatch, own: OwnTokens | None = None, layouts: Sequence[SampleLayout] = ()
    ) -> torch.Tensor:
        own, transformer = own or self._own(batch), transformer_of(self.model)
        layouts, decoder = layouts or self.layouts(own), decoder_of(transformer)
        self._batch.layout, switch = layouts[0], rotary_switch(self.model.config)
        with ExitStack() as restore:
            if switch and max(batch.lengths) > switch:
                is_long = own.of_tokens(in_long_samples(switch, batch.lengths, batch.input_ids.device))
                of_each = partial(rotary_of_each_sample, decoder.rotary_emb.forward, switch, is_long)
                restore.enter_context(forward_replaced(decoder.rotary_emb, of_each))
            if len(layouts) > 1:
                saving = self._host.saving if self.execution.offloads_activations else nullcontext
                tiles = Tiles(layouts, own.sizes, self.ranks, saving, partial(setattr, self, "tile_in_progress"))
                last = [] if isinstance(decoder.norm, StandIn) else [decoder.norm]
                restore.enter_context(tiles.through([*layers_of(transformer), *last]))
            return self._head_output(own.batch, position_ids=own.batch.position_ids, sample_layout=layouts[0])


def _set_attention(decoder: PreTrainedModel, name: str) -> None:
    # Not on the root, to which FSDP gives a class that transformers does not know.
    with quiet_transformers():
        decoder.set_attn_implementation(name)
