"""One batch's decoding loop, which transformers' `generate` calls once it has prepared the inputs and the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicLayer, GenerationConfig, LogitsProcessorList

from finetune.data.micro_batches import sent
from finetune.data.prompt_format import token_ids
from finetune.errors import TrainingError
from finetune.generation.sampling import NOT_FINITE, Key, Sampling
from finetune.private_apis import for_next_token

_ROOM_AT_ONCE = 64  # tokens


class Completion(NamedTuple):
    tokens: list[int]  # with the end token, unless it is truncated
    is_truncated: bool


@dataclass(frozen=True)
class Decoding:
    prompt_rows: Sequence[int]  # for each sequence, its row of the inputs
    keys: Sequence[Key]
    sampling: Sampling
    max_new_tokens: int
    selects_rows: bool  # whether the cache is known to hold all that a sequence carries along
    goes_on: Callable[[bool], bool]  # from whether this rank is busy, to whether it has to run another pass
    on_token: Callable[[int], None] | None  # of the first sequence

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> list[Completion]:
        stops, processors = set(token_ids(generation_config.eos_token_id)), self.sampling.processors()
        streams = list(map(self.sampling.stream, self.keys))
        written: list[list[int]] = [[] for _ in self.keys]
        in_batch, unfinished = list(range(len(written))), set(range(len(written)))
        for count in range(self.max_new_tokens):
            new = 1 if count and model_kwargs.get("use_cache", True) else None
            inputs = model.prepare_inputs_for_generation(
                input_ids, next_sequence_length=new, is_first_iteration=not count, **model_kwargs
            )
            outputs = model(**inputs, return_dict=True)
            logits, model_kwargs = outputs.logits[:, -1].float(), for_next_token(model, outputs, model_kwargs)
            del outputs
            if not count and len(logits) < len(in_batch):  # each prompt was computed once
                rows = _select(self.prompt_rows, model_kwargs, logits.device)
                input_ids, logits = input_ids[rows], logits[rows]
            if not count and self.selects_rows:
                _make_room(model_kwargs, input_ids.shape[1] + self.max_new_tokens)
            if not self.sampling.for_rollouts:  # whose loss knows nothing of the generation config's bans
                logits = logits_processor(input_ids, logits)  # type: ignore[arg-type]
            scores = processors(input_ids, logits)  # type: ignore[arg-type]
            chosen = self.sampling.choose(scores, [streams[each] for each in in_batch])
            for sequence, token in zip(in_batch, chosen.tolist(), strict=True):
                if token == NOT_FINITE:
                    raise TrainingError("The model's logits are not finite. Try --mixed_precision no, or a lower --lr.")
                if sequence in unfinished:
                    written[sequence].append(token)
                    if self.on_token and not sequence:
                        self.on_token(token)
                    if token in stops:
                        unfinished.remove(sequence)
            if not self.goes_on(bool(unfinished)):
                break
            input_ids = torch.cat([input_ids, chosen[:, None]], 1)
            staying = [row for row, sequence in enumerate(in_batch) if sequence in unfinished] or [0]
            if self.selects_rows and len(staying) < len(in_batch):
                input_ids = input_ids[_select(staying, model_kwargs, input_ids.device)]
                in_batch = [in_batch[row] for row in staying]
        return [Completion(tokens, sequence in unfinished) for sequence, tokens in enumerate(written)]


def _select(rows: Sequence[int], model_kwargs: dict[str, Any], device: torch.device) -> Tensor:
    """Leave these rows in the cache, the mask and the positions, and return them as an index."""
    index = sent(torch.tensor(rows), device)
    for name, value in model_kwargs.items():
        if isinstance(value, Cache):
            value.reorder_cache(index)  # type: ignore[arg-type]
        elif isinstance(value, Tensor) and value.ndim > 1:
            model_kwargs[name] = value.index_select(-2, index)  # positions may have an axis before the batch's
    return index


def _make_room(model_kwargs: dict[str, Any], longest: int) -> None:
    for cache in (value for value in model_kwargs.values() if isinstance(value, Cache)):
        cache.layers = [
            _RoomyLayer(each, longest) if type(each) is DynamicLayer and each.is_initialized else each
            for each in cache.layers
        ]


class _RoomyLayer(DynamicLayer):
    """transformers' own layer copies all of its keys and values for each new token. This one has room to write in."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer, longest: int) -> None:
        vars(self).update(vars(layer))
        self._buffers, self._longest = [self.keys, self.values], longest

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, count = self.keys.shape[-2], key_states.shape[-2]
        if start + count > self._buffers[0].shape[-2]:
            more = max(count, min(_ROOM_AT_ONCE, self._longest - start))
            self._buffers = [functional.pad(each, (0, 0, 0, more)) for each in self._buffers]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer.narrow(-2, start, count).copy_(states)
        self._show(start + count)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._buffers = [each.index_select(0, beam_idx) for each in self._buffers]
        self._show(self.keys.shape[-2])

    def _show(self, length: int) -> None:
        self.keys, self.values = (each.narrow(-2, 0, length) for each in self._buffers)
