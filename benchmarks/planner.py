"""The planner's estimate beside the measured peak, over varied settings.

    python -m benchmarks.planner

Each run is a process of its own. On a CPU the peak is its resident memory; on a GPU it is what torch reserved, to which
the estimate adds CUDA's own. Exits with 1 if an estimate is off by more than BAR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.contenders import peak_bytes
from benchmarks.works import LORA

BAR = 0.15
_ADAPTER = {"use_peft": True, "lora_config": LORA}
_LONG = {"batching_strategy": "packing", "context_length": 2048, "batch_size_training": 1}
_ALL_TARGETS = "LoRA, one sample of 2,048 targets, compiled"
SETTINGS: dict[str, dict[str, Any]] = {
    "LoRA": _ADAPTER,
    "LoRA, 256 tokens at once": _ADAPTER | {"micro_batch_tokens": 256},
    "LoRA with dropout on q and v, a pack of 2,048": {"use_peft": True} | _LONG,
    "LoRA, a pack of 2,048, checkpointing": _ADAPTER | _LONG | {"activation_checkpointing": True},
    _ALL_TARGETS: _ADAPTER | {"batch_size_training": 1, "compile": True},
    "QLoRA": _ADAPTER | {"quantization": "4bit", "batch_size_training": 4},
    "LoRA, stock forward": _ADAPTER | {"fast_path": False, "batch_size_training": 2},
    "Full, with a checkpoint being saved": {"batch_size_training": 4, "save_steps": 1},
    "Full, 8-bit AdamW, 20 layers frozen": {"optimizer": "adamw_8bit", "freeze_layers": True, "num_freeze_layers": 20},
    "Full, FSDP": {"enable_fsdp": True, "batch_size_training": 4},
}


def measure(name: str, model: str, precision: str, scratch: str) -> dict[str, int]:
    import torch

    import finetune
    from finetune.config.bundled import DEMO_DATA

    settings = {"batching_strategy": "padding", "batch_size_training": 8, "num_epochs": 1} | SETTINGS[name]
    settings["mixed_precision"] = precision
    # Two steps, and no more data than they take, since the estimate is for an epoch's largest step.
    count = 28 if settings["batching_strategy"] == "packing" else 2 * settings["batch_size_training"]
    rows = Path(scratch, "rows.jsonl")
    lines = (DEMO_DATA / "train.jsonl").read_text().splitlines()
    if name == _ALL_TARGETS:
        lines = [json.dumps({"input_ids": list(range(first, first + 2048))}) for first in (100, 200)]
    rows.write_text("\n".join(lines[:count]))
    folder = Path(scratch, "out")
    finetune.main(**settings, model_name=model, dataset=rows, run_validation=False, save_model=False, output_dir=folder)
    return {
        "estimated": json.loads((folder / "run.json").read_text())["execution"]["estimated_peak_bytes"],
        "measured": torch.cuda.max_memory_reserved() + 2**30 if torch.cuda.is_available() else peak_bytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="auto", choices=["auto", "bf16", "no"])
    parser.add_argument("--task", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(arguments.task, arguments.model, arguments.precision, scratch)))
        return
    print("| Settings | Estimated GiB | Measured GiB | Error |\n|---|---|---|---|")
    errors = []
    for name in SETTINGS:
        command = [sys.executable, "-m", "benchmarks.planner", *sys.argv[1:], "--task", name]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
        estimated, measured = json.loads(finished.stdout.splitlines()[-1]).values()
        errors.append(estimated / measured - 1)
        print(f"| {name} | {estimated / 2**30:.2f} | {measured / 2**30:.2f} | {errors[-1]:+.0%} |", flush=True)
        print(*(line for line in finished.stderr.splitlines() if line.startswith("Estimated")), file=sys.stderr)
    sys.exit(max(map(abs, errors)) > BAR)


if __name__ == "__main__":
    main()
