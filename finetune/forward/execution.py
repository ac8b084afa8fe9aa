"""The choices that change a step's speed and memory, and its result only by rounding."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PretrainedConfig

from finetune.config.schema import ComputeSettings
from finetune.model.architectures import rotary_switch, splits_tokens

_TOKEN_BUDGET = {"cpu": 2048, "mps": 2048, "cuda": 4096}
# The least part of the tokens that sharing has to save. Gathering the keys has a cost too.
_LEAST_SAVING = {"auto": 0.02, "true": 0.0, "false": math.inf}


@dataclass(frozen=True)
class Execution:
    token_budget: int
    checkpointed_part: float = 0.0  # of the layers, in the largest micro-batch
    least_saving: float = math.inf  # for which prefixes are shared
    compile_cache: Path | None = None  # None compiles nothing
    disabled: frozenset[str] = frozenset()  # of --disable_optimizations
    # The most tokens that a micro-batch may have with no layer recomputed, with one, and so on for each of the model's.
    token_limits: tuple[int, ...] = (0,)
    tiles_layers: bool = False  # a micro-batch beyond the budget goes through each layer in tiles of that size
    offloads_activations: bool = False
    offloads_embeddings: bool = False
    reduces_once: bool = False  # FSDP keeps the gradients whole until a step's last micro-batch
    bucketed: bool = False
    fast_path: bool = True
    cached_tokens: int = 0  # the most at once, while rollouts are sampled
    samples_gathered: bool = False  # FSDP keeps the weights whole meanwhile

    def longest_kept(self, layer: int, layers: int) -> int | None:
        """The most tokens for which a stage's layer keeps its activations, or None if it always does."""
        if layer >= checkpointed_layers(self.checkpointed_part, layers):
            return None
        return self.token_limits[layer * len(self.token_limits) // layers]


def usual_execution(settings: ComputeSettings, device: torch.device) -> Execution:
    """For a short run with memory to spare."""
    # MPS keeps a compiled graph for every shape that it has seen, and what follows a shared prefix has any length.
    bucketed = device.type == "mps"
    sharing = "false" if bucketed and settings.share_prefixes == "auto" else settings.share_prefixes
    return Execution(
        token_budget=settings.micro_batch_tokens or _TOKEN_BUDGET[device.type],
        checkpointed_part=float(settings.recomputation == "true"),
        least_saving=_LEAST_SAVING[sharing],
        disabled=frozenset(settings.disable_optimizations or ()),
        tiles_layers=settings.sequence_tiling == "true",
        offloads_activations=settings.offload_activations == "true",
        offloads_embeddings=settings.offload_embeddings == "true",
        bucketed=bucketed,
        fast_path=settings.fast_path,
    )


def inference_execution(settings: ComputeSettings, config: PretrainedConfig, device: torch.device) -> Execution:
    """Without a backward pass nothing is recomputed, and tiles cost nothing."""
    tiles = settings.sequence_tiling != "false" and splits_tokens(settings, config)
    return replace(
        usual_execution(settings, device), checkpointed_part=0.0, offloads_activations=False, tiles_layers=tiles
    )


def suited_to(config: PretrainedConfig, context_length: int, execution: Execution) -> Execution:
    """Where a sample's length chooses its rotary embedding, a prefix differs between samples, and padding counts."""
    depends_on_length = context_length > (rotary_switch(config) or context_length)
    return replace(execution, least_saving=math.inf, bucketed=False) if depends_on_length else execution


def checkpointed_layers(part: float, layers: int) -> int:
    return math.ceil(round(part * layers, 6))
