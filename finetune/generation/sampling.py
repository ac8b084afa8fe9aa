"""From logits to the next token. Each sequence has random numbers of its own, which no batch or device changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from finetune.config.answer_settings import SamplingSettings
from finetune.data.micro_batches import sent

NOT_FINITE = -1  # in a token's place


class Key(NamedTuple):
    """With the seed, it decides a sequence's random numbers."""

    row: int
    step: int = 0
    place: int = 0  # in its group


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int = 0
    for_rollouts: bool = False

    @classmethod
    def of(cls, settings: SamplingSettings, seed: int, for_rollouts: bool = False) -> Self:
        samples = for_rollouts or settings.top_p < 1 or settings.top_k > 0
        temperature = float(samples) if settings.temperature is None else settings.temperature
        return cls(temperature, settings.top_p, settings.top_k, settings.repetition_penalty, seed, for_rollouts)

    def stream(self, key: Key) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def processors(self) -> LogitsProcessorList:
        """In transformers' order."""
        processors = LogitsProcessorList()
        if self.repetition_penalty != 1:
            processors.append(RepetitionPenaltyLogitsProcessor(self.repetition_penalty))
        if self.temperature not in (0, 1):
            processors.append(TemperatureLogitsWarper(self.temperature))
        if self.temperature and self.top_k:
            processors.append(TopKLogitsWarper(self.top_k))
        if self.temperature and self.top_p < 1:
            processors.append(TopPLogitsWarper(self.top_p))
        return processors

    def choose(self, scores: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
        if self.temperature:
            return _drawn(scores, streams)
        highest, tokens = scores.max(-1)
        return tokens.masked_fill(~highest.isfinite(), NOT_FINITE)


def _drawn(scores: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """A block of the vocabulary, and then a token in it, each by the largest ratio to an exponential number.

    One uniform number against the cumulative sum would let rounding move the draw among rare tokens. A number for
    every token would cost more than the model's pass.
    """
    size = math.isqrt(scores.shape[1] - 1) + 1
    blocks = functional.pad(scores.softmax(-1), (0, size * size - scores.shape[1])).view(-1, size, size)
    numbers = np.stack([stream.standard_exponential((2, size)) for stream in streams])
    of_blocks, of_tokens = sent(torch.from_numpy(numbers).float(), scores.device).unbind(1)
    masses = blocks.sum(-1)
    block = (masses / of_blocks).argmax(-1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / of_tokens).argmax(-1)
    return (block * size + within).masked_fill(masses.sum(-1).isnan(), NOT_FINITE)
