"""What run.json says about a run."""

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from finetune.config.schema import Settings
from finetune.data.encoding import Encoder
from finetune.data.loader import BatchLoader
from finetune.data.preparation import Splits
from finetune.model.precision import Precision
from finetune.model.scorers import Scorer
from finetune.parallel.layout import Layout
from finetune.parallel.world import World
from finetune.training.loop import Cadence

_LIBRARIES = ("finetune-llama", "torch", "transformers", "tokenizers", "peft", "datasets", "numpy")


def describe_inputs(
    settings: Settings,
    splits: Splits,
    encoder: Encoder,
    model_fingerprint: str,
    cadence: Cadence,
    rows_per_step: int,
    eval_loader: BatchLoader | None,
) -> dict[str, Any]:
    """The part that decides the result."""
    return {
        "settings": settings.model_dump(mode="json"),
        "data": {**splits.describe(), "prompt_format": asdict(encoder.prompt_format)},
        "evaluation": _evaluated(eval_loader, settings.max_eval_step) if eval_loader else None,
        "model": {"fingerprint": model_fingerprint},
        "plan": {
            "steps": cadence.total_steps,
            "steps_per_epoch": cadence.steps_per_epoch,
            "rows_per_step": rows_per_step,
        },
    }


def _evaluated(loader: BatchLoader, max_batches: int) -> dict[str, Any]:
    """Evaluation losses can be compared only while this stays the same."""
    rows = loader.schedule.rows_per_epoch
    limit = max_batches * loader.schedule.batching.rows_per_step
    return {"fingerprint": loader.dataset.fingerprint(), "rows": min(rows, limit or rows)}


def describe_execution(layout: Layout, precision: Precision, scorer: Scorer, world: World) -> dict[str, Any]:
    parameters = list(scorer.model.parameters())
    on_cuda = world.device.type == "cuda"
    return {
        "execution": {
            "device": world.device.type,
            "processes": world.size,
            "layout": layout.name,
            **precision.describe(),
            "path": scorer.name,
            "micro_batch_tokens": scorer.token_budget,
            "parameters": sum(parameter.numel() for parameter in parameters),
            "trained_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        },
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        "hardware": {
            "platform": platform.platform(),
            "processor": torch.cuda.get_device_name(world.device) if on_cuda else platform.machine(),
            "threads": torch.get_num_threads(),
        },
    }


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # run from a checkout that was not installed
        return None
