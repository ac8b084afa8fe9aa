"""An embedding and a head whose vocabulary is split over ranks. It need not divide evenly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from finetune.parallel.layout import local_operand
from finetune.parallel.peers import Peers


def split_embedding(embedding: nn.Embedding, peers: Peers) -> None:
    embedding.weight = peers.split(embedding.weight, 0)
    embedding.forward = partial(_look_up, embedding, peers)  # type: ignore[method-assign]


def _look_up(embedding: nn.Embedding, peers: Peers, tokens: torch.Tensor) -> torch.Tensor:
    span, padding = peers.span(len(embedding.weight)), embedding.padding_idx
    rows, elsewhere = _own_indices(tokens, span)
    own_padding = padding - span.start if padding is not None and padding in span else None
    found = functional.embedding(rows, local_operand(embedding.weight), own_padding)
    return peers.sum(found.masked_fill(elsewhere[..., None], 0))


@dataclass(frozen=True)
class SplitHead:
    """A head's forward. Called, it gives all logits to every rank. `losses` does without moving them."""

    own_logits: Callable[[torch.Tensor], torch.Tensor]
    vocabulary: int
    peers: Peers

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.peers.concatenate(self.own_logits(self.peers.fan_out(hidden)), self.vocabulary)

    def losses(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Each row's cross-entropy, in fp32, for which the ranks exchange two numbers."""
        logits = self.own_logits(self.peers.fan_out(hidden)).float()
        columns, elsewhere = _own_indices(targets, self.peers.span(self.vocabulary))
        of_target = logits.gather(-1, columns[:, None])[:, 0].masked_fill(elsewhere, 0)
        own = torch.stack([logits.logsumexp(-1), of_target])
        normalisers, of_targets = self.peers.concatenate(own[..., None], self.peers.size).unbind()
        return normalisers.logsumexp(-1) - of_targets.sum(-1)


def _own_indices(tokens: torch.Tensor, span: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's place in this rank's span, and whether it lies outside, in which case the place is 0."""
    elsewhere = (tokens < span.start) | (tokens >= span.stop)
    return (tokens - span.start).masked_fill(elsewhere, 0), elsewhere
