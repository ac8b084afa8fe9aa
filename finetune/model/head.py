"""The loss of each target token, without ever holding all the logits."""

from collections.abc import Callable

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune.parallel.vocabulary import SplitHead

_LOGITS_PER_CHUNK = 2**25


def target_losses(
    head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int
) -> torch.Tensor:
    """Cross-entropy of `head(hidden)`, in fp32, for each row. All chunks but the last are recomputed in backward."""

    def chunk_losses(rows: torch.Tensor, row_targets: torch.Tensor) -> torch.Tensor:
        if isinstance(head, SplitHead):
            return head.losses(rows, row_targets)
        return functional.cross_entropy(head(rows).float(), row_targets, reduction="none")

    size = max(_LOGITS_PER_CHUNK // vocabulary, 1)
    *recomputed, last = zip(hidden.split(size), targets.split(size), strict=True)
    losses = [checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in recomputed]
    return torch.cat([*losses, chunk_losses(*last)])
