"""The choices that change a step's speed and memory, and its result only by rounding."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.config.schema import Settings

_TOKEN_BUDGET = {"cpu": 2048, "mps": 2048, "cuda": 4096}
# The least part of the tokens that sharing has to save. Gathering the keys has a cost too.
_LEAST_SAVING = {"auto": 0.02, "true": 0.0, "false": math.inf}


@dataclass(frozen=True)
class Execution:
    token_budget: int
    checkpointed_part: float = 0.0  # of the layers
    least_saving: float = math.inf  # for which prefixes are shared
    compile_cache: Path | None = None  # None compiles nothing
    disabled: frozenset[str] = frozenset()  # of --disable_optimizations


def usual_execution(settings: Settings, device: torch.device) -> Execution:
    """For a short run with memory to spare."""
    return Execution(
        token_budget=settings.micro_batch_tokens or _TOKEN_BUDGET[device.type],
        checkpointed_part=float(settings.checkpoints_activations),
        least_saving=_LEAST_SAVING[settings.share_prefixes],
        disabled=frozenset(settings.disable_optimizations or ()),
    )


def checkpointed_layers(part: float, layers: int) -> int:
    return math.ceil(round(part * layers, 6))
