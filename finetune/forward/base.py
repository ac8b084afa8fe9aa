"""What every forward answers: a micro-batch goes in, and each target's log-probability comes out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from finetune.data.micro_batches import MicroBatch, Segment
from finetune.data.tokenizing.vision import Vision
from finetune.forward.head import AfterHead, OfLogits, target_log_probs
from finetune.forward.host_embeddings import HostEmbedding
from finetune.forward.kernels import Kernels
from finetune.forward.lora import forward_replaced
from finetune.model.architectures import Model, transformer_of, vocabulary_size
from finetune.model.precision import Precision
from finetune.parallel.pipeline import StandIn


class Forward(ABC):
    """Results are in fp32, with a row for each of `batch.targets`. A target that is only padding gets zeros.

    Each method runs the model once. Call one of them for a micro-batch, as FSDP and pipelines expect.
    `module` is the model, or a parallel wrapper around it.
    """

    name: str
    token_budget = 1
    least_saving = math.inf
    bucketed = False
    ranks = 1  # that split a micro-batch's tokens, each with a budget of its own
    tile_in_progress: slice | None = None  # of this rank's tokens, while a layer computes only those

    def __init__(self, model: Model, module: nn.Module, precision: Precision) -> None:
        self.model = model
        self._module = module
        self._precision = precision
        self.kernels = Kernels()

    def active(self) -> AbstractContextManager[None]:
        """The span within which the model and its backward pass may run."""
        return nullcontext()

    @abstractmethod
    def from_logits(self, batch: MicroBatch, function: OfLogits, *beside: Tensor) -> Tensor:
        """`function(logits, targets, *beside)` is handed the targets' logits, a chunk of rows at a time."""

    def target_states(self, batch: MicroBatch) -> Tensor:
        """What the head would get for each target, in its dtype."""
        return self._with_head(batch, lambda rows: rows)

    def log_probs(self, batch: MicroBatch) -> Tensor:
        return self.from_logits(batch, target_log_probs)

    def summed_log_probs(self, batch: MicroBatch) -> Tensor:
        """The same as `log_probs(batch).sum()`, and possibly faster."""
        return self.log_probs(batch).sum()

    @abstractmethod
    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """What a pipeline stage without the head hands to the next one."""

    def uses(self, batch: MicroBatch) -> Tensor:
        """`batch.uses()`, of the tokens that this rank computes."""
        return batch.uses()

    def micro_batch(self, segments: Sequence[Segment], device: torch.device) -> MicroBatch:
        return MicroBatch.of(segments, device, least_saving=self.least_saving, bucketed=self.bucketed)

    def filler(self, has_media: bool, device: torch.device) -> MicroBatch:
        return MicroBatch.filler(device)

    def _with_head(self, batch: MicroBatch, of_rows: Callable[[Tensor], Tensor], **options: Any) -> Tensor:
        """`of_rows` gets the targets' hidden states. It runs as the head, for which FSDP gathers the weight."""
        head = transformer_of(self.model).get_output_embeddings()

        def in_its_place(hidden: Tensor) -> Tensor:
            return of_rows(hidden.flatten(0, 1).index_select(0, batch.target_positions))

        with nullcontext() if isinstance(head, StandIn) else forward_replaced(head, in_its_place):
            return self.hidden_states(batch, **options)

    def _rows(self, batch: MicroBatch) -> int:
        """How many the model sees the tokens in."""
        return 1

    def _call_model(self, batch: MicroBatch, **arguments: Any) -> Tensor:
        is_on_host = isinstance(transformer_of(self.model).get_input_embeddings().forward, HostEmbedding)
        input_ids = (batch.host_ids if is_on_host else batch.input_ids).view(self._rows(batch), -1)
        with self._precision.autocast(batch.input_ids.device):
            logits: Tensor = self._module(input_ids=input_ids, use_cache=False, **arguments).logits
        return logits

    def _head_output(self, batch: MicroBatch, **arguments: Any) -> Tensor:
        """In the logits' place, it may be a stage's hidden states or a loss, which the model must not scale or cap.

        It still leaves as the model's own result, since FSDP starts its backward pass from there.
        """
        transformer, outputs = transformer_of(self.model), []
        own_forward = transformer.forward

        def set_aside(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            outputs.append(output)
            return output.new_zeros(1, 1, 1)

        def put_back(*given: Any, **keywords: Any) -> Any:
            result = own_forward(*given, **keywords)
            [result.logits] = outputs
            return result

        with (
            transformer.get_output_embeddings().register_forward_hook(set_aside),
            forward_replaced(transformer, put_back),
        ):
            return self._call_model(batch, **arguments)


class StockForward(Forward):
    """The model as it is. Samples stay apart because each goes through it alone, and a pair as two padded rows."""

    name = "stock"

    def from_logits(self, batch: MicroBatch, function: OfLogits, *beside: Tensor) -> Tensor:
        return function(self._target_logits(batch).float(), batch.targets, *beside)

    def micro_batch(self, segments: Sequence[Segment], device: torch.device) -> MicroBatch:
        return MicroBatch.of(segments, device, even=True)

    def _rows(self, batch: MicroBatch) -> int:
        assert len(set(batch.lengths)) == 1
        return len(batch.lengths)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        return self._head_output(batch)

    @torch.no_grad()
    def after_head(self, device: torch.device) -> AfterHead | None:
        head = transformer_of(self.model).get_output_embeddings()

        def of_head_output(output: Tensor) -> Tensor:
            with head.register_forward_hook(lambda *_: output.to(device)[None, None]):
                return self._call_model(MicroBatch.filler(device)).flatten()

        return AfterHead.measured(of_head_output, vocabulary_size(self.model.config))

    def _target_logits(self, batch: MicroBatch) -> Tensor:
        return self._call_model(batch).flatten(0, 1)[batch.target_positions]


class VisionForward(StockForward):
    """The stock forward on one sample and its images, with the head on target positions only."""

    name = "vision"

    def __init__(self, model: Model, module: nn.Module, precision: Precision, vision: Vision) -> None:
        super().__init__(model, module, precision)
        tokens, media = vision.blank()
        self._blank = Segment(torch.tensor(tokens), torch.zeros(len(tokens), dtype=torch.long), media)

    def filler(self, has_media: bool, device: torch.device) -> MicroBatch:
        return MicroBatch.of([self._blank], device, weight=0.0) if has_media else MicroBatch.filler(device)

    def _target_logits(self, batch: MicroBatch) -> Tensor:
        return self._call_model(batch, logits_to_keep=batch.target_positions, **batch.media)[0]
