"""Before training, the fast path has to agree with the stock forward on the real model and device."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PretrainedConfig

from finetune.data.micro_batches import MicroBatch, Segment
from finetune.data.samples import NO_LOSS, Samples
from finetune.data.tokenizing.vision import Vision
from finetune.errors import InputError, TrainingError, first_line, is_out_of_memory
from finetune.forward.attention import SampleLayout
from finetune.forward.attention_check import LONGEST_WITHOUT_CUDNN, attention_disagreement
from finetune.forward.base import Forward, StockForward, VisionForward
from finetune.forward.execution import Execution, suited_to
from finetune.forward.experts import same_experts_each_time
from finetune.forward.flash_attention import has_flash
from finetune.forward.flat import FlatForward
from finetune.forward.head import AfterHead, target_log_probs
from finetune.forward.own_tokens import OwnTokens
from finetune.forward.recomputation import recomputing_every_layer
from finetune.model.architectures import Model, layers_of, text_value, transformer_of, vocabulary_size
from finetune.model.precision import Precision
from finetune.parallel.context import ContextGroup
from finetune.parallel.world import World

log = logging.getLogger(__name__)


_PROBE_TOKENS = 32
# The mean difference between the two paths' log-probabilities, as a share of their mean.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_GRADIENT_TOLERANCE = {torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.3}  # as a share of the norm

# The parts that the fast path can go without. Of two that fail only together, the later one goes.
_WITHOUT: dict[str, Callable[[Execution], Execution]] = {
    "flash attention": lambda execution: replace(execution, disabled=execution.disabled | {"flash_attention"}),
    "fused layers": lambda execution: replace(execution, disabled=execution.disabled | {"fused_layers"}),
    "grouped experts": lambda execution: replace(execution, disabled=execution.disabled | {"grouped_experts"}),
    "compilation": lambda execution: replace(execution, compile_cache=None),
    "shared prefixes": lambda execution: replace(execution, least_saving=math.inf),
}


def choose_forward(
    model: Model,
    module: nn.Module,
    precision: Precision,
    samples: Samples,
    context_length: int,
    execution: Execution,
    world: World,
    vision: Vision | None,
    context: ContextGroup | None = None,
) -> Forward:
    if vision:
        return VisionForward(model, module, precision, vision)
    execution = suited_to(model.config, context_length, execution)
    longest = min(int(samples.lengths.max()), context_length)
    parts = [name for name, without in _WITHOUT.items() if without(execution) != execution]
    if not has_flash(world.device, precision.compute):
        parts = [name for name in parts if name != "flash attention"]
    comparison = _Comparison(model, precision, samples, longest, "flash attention" in parts, world)
    if not execution.fast_path:
        comparison.refuse_unless_trainable()
        return StockForward(model, module, precision)
    after_head = comparison.after_head()
    probed: dict[frozenset[str], tuple[FlatForward, str | None]] = {}

    def reason_against(left_out: Collection[str]) -> str | None:
        if (key := frozenset(left_out)) not in probed:
            in_one_piece = replace(_leaving_out(left_out, execution), tiles_layers=False)
            fast = FlatForward(model, model, precision, in_one_piece, after_head)
            probed[key] = fast, comparison.disagreement(fast)
        return probed[key][1]

    reason = _length_dependence(model.config, longest) if after_head else "it changes the logits after the head"
    if reason := reason or (reason_against([]) and reason_against(parts)):
        comparison.refuse_unless_trainable()
        if context:
            raise InputError(
                f"--context_parallel needs the fast path, which does not fit this model: {reason}. Leave it out."
            )
        log.warning(
            f"The fast path does not fit this model: {reason}. "
            "Training uses the stock forward, one sample at a time, which is slower and as correct."
        )
        return StockForward(model, module, precision)
    culprits = parts if reason_against([]) else []
    for part in culprits:  # each comes back in turn, and stays if all is still right
        if not reason_against(others := [each for each in culprits if each != part]):
            culprits = others
    if culprits:
        log.warning(
            f"Training goes without {' and '.join(culprits)}, which is slower and as correct. "
            f"With it, {reason_against([])}."
        )
    forward = FlatForward(model, module, precision, _leaving_out(culprits, execution), after_head, context)
    forward.kernels = probed[frozenset(culprits)][0].kernels  # which know by now whether compiling works
    return forward


def _leaving_out(parts: Collection[str], execution: Execution) -> Execution:
    for name in parts:
        execution = _WITHOUT[name](execution)
    return execution


def _length_dependence(config: PretrainedConfig, longest: int) -> str | None:
    """What short samples cannot show."""
    if (text_value(config, "attention_chunk_size") or longest) < longest:
        return "it attends in chunks"
    if text_value(config, "attn_temperature_tuning"):
        return "its attention's temperature follows a token's place in the batch"
    if (text_value(config, "index_topk") or longest) < longest:
        return "it attends to a selection of the keys"
    rope = text_value(config, "rope_parameters") or {}
    of_layers = [each for each in rope.values() if isinstance(each, dict)]
    for each in of_layers or [rope]:
        unscaled = each.get("original_max_position_embeddings") or text_value(config, "max_position_embeddings")
        if each.get("rope_type") in ("dynamic", *["longrope"] * bool(of_layers)) and longest > (unscaled or longest):
            return "its rotary embedding changes with the longest sample in a batch"
    return None


class _Comparison:
    """Every rank gets the same verdict, and takes the same way through the collectives."""

    def __init__(
        self, model: Model, precision: Precision, samples: Samples, longest: int, flash: bool, world: World
    ) -> None:
        self._model, self._dtype, self._longest, self._world = model, precision.compute, longest, world
        self._stock = StockForward(model, model, precision)
        # On a GPU it costs little to show the kernel for long rows the layers' own tensors too.
        length = min(LONGEST_WITHOUT_CUDNN + _PROBE_TOKENS, longest) if flash else _PROBE_TOKENS
        self._first = _probe(samples, int(samples.lengths.argmax()) if flash else 0, length)
        self._second = second = _probe(samples, len(samples) - 1, _PROBE_TOKENS)
        self._of_odd_length = _probe(samples, int(samples.lengths.argmax()), min(longest, LONGEST_WITHOUT_CUDNN + 1))
        half, other = len(second.input_ids) // 2, _probe(samples, 0, _PROBE_TOKENS)
        self._fork = Segment(
            torch.cat([second.input_ids[:half], other.input_ids]),
            torch.cat([second.shift_labels[:half], other.shift_labels]),
        )

    def after_head(self) -> AfterHead | None:
        self._model.eval()
        with self._own_forward_failing():
            is_there = transformer_of(self._model).get_output_embeddings() is not None
            return self._stock.after_head(self._world.device) if is_there else None

    @torch.no_grad()
    def refuse_unless_trainable(self) -> None:
        """By its own forward. Some take only certain lengths, and a token that sees the next would learn to copy it."""
        self._model.eval()
        tokens, labels, *_ = self._second
        half, device = -(-len(tokens) // 2), self._world.device
        batches = [MicroBatch.of([Segment(tokens[:stop], labels[:stop])], device) for stop in (half, None)]
        with self._own_forward_failing():
            before, after = (self._stock.log_probs(batch)[:half] for batch in batches)
            self._model.train()
            self._stock.log_probs(MicroBatch.of([self._of_odd_length], device))
            self._model.eval()
        if any(self._world.gather(bool((before - after).abs().sum() > _TOLERANCE[self._dtype] * before.abs().sum()))):
            raise InputError(
                f"In this {self._model.config.model_type} model, a token's logits depend on the tokens that follow it, "
                "so it cannot learn to predict them. Choose a causal language model."
            )

    @contextmanager
    def _own_forward_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an unfamiliar architecture can fail in any way
            if is_out_of_memory(error) or isinstance(error, InputError | TrainingError) or self._world.size > 1:
                raise
            raise InputError(
                f"This {self._model.config.model_type} model's own forward fails on a sample: "
                f"{first_line(error)} Choose a causal language model that takes text of any length."
            ) from error

    def disagreement(self, fast: FlatForward) -> str | None:
        model, world, sharing = self._model, self._world, fast.least_saving < math.inf
        model.eval()
        batch = MicroBatch.of([self._first, self._second], world.device)
        [layout], forks = fast.layouts(OwnTokens(batch, None)), [self._fork] * sharing

        def of_attention() -> str | None:
            asked = layout.kinds, self._longest, self._dtype, world.device
            try:
                return attention_disagreement(*asked, flash=layout.flash, sharing=sharing)
            except Exception as error:  # a faulty kernel can fail in any way
                return first_line(error)

        def of_gradients() -> str | None:
            # The tests cannot vouch for another machine's kernels. No gradient crosses a pipeline's stages here.
            is_due = any(world.gather(layout.flash or fast.kernels.compiles)) and world.stages == 1
            is_long = len(self._first.input_ids) > _PROBE_TOKENS
            groups = [[self._second, *forks], *[[self._first]] * is_long]
            return self._of_gradients(fast, groups) if is_due else None

        stages = partial(self._of_log_probs, fast, batch, layout, forks), of_attention, of_gradients
        return next((reason for stage in stages for reason in world.gather(stage()) if reason), None)

    @torch.no_grad()
    def _of_log_probs(
        self, fast: FlatForward, batch: MicroBatch, layout: SampleLayout, forks: list[Segment]
    ) -> str | None:
        model, world, device, first, second = self._model, self._world, self._world.device, self._first, self._second
        other_first = Segment((first.input_ids + 1) % vocabulary_size(model.config), first.shift_labels)
        failure = None
        embedded: list[torch.Tensor] = []
        try:
            with fast.active(), self._noting_first_layers_input(embedded):
                with same_experts_each_time(model):
                    log_probs = fast.from_logits(batch, target_log_probs, layouts=[layout])
                    beside_another = fast.log_probs(MicroBatch.of([other_first, second], device))
                sharing = [fast.log_probs(MicroBatch.of([second, each], device, least_saving=0)) for each in forks]
        except Exception as error:  # an unfamiliar architecture or a faulty kernel can fail in any way
            failure = first_line(error)
            if world.stages > 1:  # the next stage is waiting for this one's output, and cannot be told to fall back
                raise _cannot_fall_back(failure) from error
        # Last, since a whole forward pass also puts back the shards that a broken one leaves gathered.
        alone: list[torch.Tensor] = []
        with self._noting_first_layers_input(alone):
            of_each = [self._stock.log_probs(MicroBatch.of([probe], device)) for probe in (first, second, *forks)]
        expected = torch.cat(of_each[:2])

        saw_window = any(world.gather(any(kind.window for kind in layout.kinds)))  # a stage may have no layer with one
        if failure:
            return failure
        if not expected.isfinite().all():
            return None  # the model is at fault, and the first step will say so
        # The same shapes give the same rounding, so even a leak smaller than bf16's noise shows here.
        of_second = slice(len(of_each[0]), None)
        if not torch.allclose(log_probs[of_second], beside_another[of_second], rtol=1e-5, atol=1e-5):
            return "one sample affects the next"
        # In 16 bits, wrong positions can hide in the noise of the losses. There is none before the first layer.
        for packed, right in zip(embedded[:1], alone[1:], strict=False):
            if (packed[-len(right) :] - right).norm() > _TOLERANCE[self._dtype] * right.norm():
                return "its position embedding follows a token's place in the batch"
        if _has_sliding_window(model.config) and not saw_window:
            return "it does not tell its attention about its sliding window"
        for found, wanted in zip([log_probs, *sharing], [expected, torch.cat(of_each[1:])], strict=False):
            difference = float((found - wanted).abs().mean() / wanted.abs().mean())
            if not difference <= _TOLERANCE[self._dtype]:
                return f"its losses differ from the stock forward's by {difference:.2%}"
        return None

    def _noting_first_layers_input(self, inputs: list[torch.Tensor]) -> AbstractContextManager[Any]:
        def note(_: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
            inputs.extend(each.float().flatten(0, -2) for each in given[:1] if each.ndim == 3)

        layers = layers_of(transformer_of(self._model)) if self._world.stages == 1 else []
        return layers[0].register_forward_pre_hook(note) if layers else nullcontext()

    def _of_gradients(self, fast: Forward, groups: Sequence[list[Segment]]) -> str | None:
        try:
            with torch.enable_grad(), recomputing_every_layer(self._model):
                found = torch.stack([self._gradient(fast, group) for group in groups]).sum(0)
                each = [self._gradient(self._stock, [probe]) for group in groups for probe in group]
        except Exception as error:
            if isinstance(self._model, FSDPModule):  # which is left in the middle of a pass
                raise _cannot_fall_back(first_line(error)) from error
            return first_line(error)
        wanted = torch.stack(each).sum(0)
        difference = float((found - wanted).norm() / wanted.norm())
        if wanted.isfinite().all() and not difference <= _GRADIENT_TOLERANCE[self._dtype]:
            return f"its gradients differ from the stock forward's by {difference:.2%}"
        return None

    def _gradient(self, forward: Forward, probes: list[Segment]) -> torch.Tensor:
        """That of a vector which is added to every token's embedding. It passes through every kernel."""
        model, device = self._model, self._world.device
        embedding = transformer_of(model).get_input_embeddings()
        shift = torch.zeros(text_value(model.config, "hidden_size"), device=device, requires_grad=True)
        with forward.active(), embedding.register_forward_hook(lambda _, __, output: output + shift.to(output.dtype)):
            batch = MicroBatch.of(probes, device, least_saving=forward.least_saving)
            return torch.autograd.grad(forward.summed_log_probs(batch), shift)[0]


def _cannot_fall_back(failure: str) -> TrainingError:
    return TrainingError(f"The fast path fails on this model: {failure}. Add --fast_path false.")


def _probe(samples: Samples, index: int, length: int) -> Segment:
    """A sample's end. Only the last tokens are targets, since each takes a row of logits in fp32."""
    tokens = torch.from_numpy(samples.tokens_and_labels(index)[0][-length - 1 :])
    labels = tokens[1:].clone()
    labels[:-_PROBE_TOKENS] = NO_LOSS
    return Segment(tokens[:-1], labels)


def _has_sliding_window(config: PretrainedConfig) -> bool:
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ["sliding_attention"]
    return bool(text_value(config, "sliding_window")) and "sliding_attention" in layer_types
