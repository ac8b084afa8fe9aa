"""The memory that a long row takes: for each further token on one device, and on each of two that split the row.

    python -m benchmarks.long_rows [--before CHECKOUT] [--parts tiles split] [--model 135M] [--layers 4] [--tokens N]

Each run is one LoRA step on one row, in processes of its own. CHECKOUT is one of commit f7233ea. On a CPU, memory is
the growth of resident memory, with glibc told to keep no freed tensor, and time is CPU time.
Exits with 1 if a bar is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.contenders import peak_bytes
from benchmarks.memory import peak_allocation
from benchmarks.planner import BAR as PLANNER_BAR
from benchmarks.shapes import SHAPES, Shape, save_description, save_weights
from benchmarks.works import LORA

TOKEN_BAR, TIME_BAR, SPLIT_BAR = 0.5, 1.25, 0.6
_NOTHING_KEPT = {"MALLOC_MMAP_THRESHOLD_": "1048576"}
_WAYS: dict[str, dict[str, Any]] = {
    "nothing recomputed": {"activation_checkpointing": False},
    "recomputed": {"activation_checkpointing": True},
    "in tiles": {"sequence_tiling": True},
}


class Run(NamedTuple):
    activations: int
    seconds: float
    estimated: int
    measured: int

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1


def step(settings: dict[str, Any]) -> Run:
    import finetune

    run, on_gpu = finetune.prepare(**settings), torch.cuda.is_available()
    clock, before = time.perf_counter if on_gpu else time.process_time, torch.cuda.memory_allocated()
    with peak_allocation() as peak:
        started = clock()
        run.train()
        seconds = clock() - started
    estimated = json.loads(Path(settings["output_dir"], "run.json").read_text())["execution"]["estimated_peak_bytes"]
    if on_gpu:
        return Run(peak_bytes() - before, seconds, estimated - 2**30, torch.cuda.max_memory_reserved())
    return Run(peak.growth, seconds, estimated, peak_bytes())


def measured(name: str, model: Path, tokens: int, flags: dict[str, Any], checkout: Path | None = None) -> Run:
    """Of the rank that takes most."""
    with tempfile.TemporaryDirectory() as scratch:
        rows, ranks = Path(scratch, "row.jsonl"), flags.get("context_parallel", 1)
        rows.write_text(json.dumps({"input_ids": [3 + at % 499 for at in range(tokens)]}))
        settings = {"model_name": str(model), "dataset": str(rows), "output_dir": f"{scratch}/out", **flags}
        settings |= {"use_peft": True, "lora_config": LORA, "context_length": tokens, "batching_strategy": "padding"}
        settings |= {"num_epochs": 1, "run_validation": False, "save_model": False, "compile": False}
        settings |= {} if torch.cuda.is_available() else {"mixed_precision": "no"}
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
        task = ["--task", json.dumps(settings), *(["--before", str(checkout)] if checkout else [])]
        command = [sys.executable, *launcher, "-m", "benchmarks.long_rows", *task]
        finished = subprocess.run(command, capture_output=True, text=True, env=_NOTHING_KEPT | os.environ)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
    run = max(Run(*json.loads(line)) for line in finished.stdout.splitlines() if line.startswith("["))
    print(
        f"| {name} | {tokens:,} | {run.activations / 2**20:,.0f} | {run.seconds:.1f} | {run.error:+.0%} |", flush=True
    )
    return run


def tiles_meet_bars(model: Path, shape: Shape, tokens: int, checkout: Path | None, rounds: int) -> bool:
    """The layers' inputs are left out on both sides, but for the one or two that would be on a GPU at once."""
    offloaded = _WAYS["in tiles"] | {"offload_activations": True}
    sides = {"whole layers": (_WAYS["recomputed"], checkout, 1), "tiles": (offloaded, None, 2)}
    runs: dict[tuple[str, int], list[Run]] = {(name, size): [] for size in (tokens // 2, tokens) for name in sides}
    for _ in range(rounds):
        for (name, size), own in runs.items():
            own.append(measured(name, model, size, *sides[name][:2]))
    costs, on_gpu = [], torch.cuda.is_available()
    for name, (*_, on_device) in sides.items():
        short, long = (median(run.activations for run in runs[name, size]) for size in (tokens // 2, tokens))
        on_host = (shape.num_hidden_layers - on_device) * shape.hidden_size * (2 * (name != "tiles") if on_gpu else 4)
        costs.append((long - short) / (tokens - tokens // 2) - on_host)
    before, now = (median(run.seconds for run in runs[name, tokens]) for name in sides)
    print(f"\nA further token: {costs[1]:,.0f} bytes against {costs[0]:,.0f}, or {costs[1] / costs[0]:.2f} of that,")
    print(f"in {now / before:.2f} of the time.\n", flush=True)
    errors = [abs(run.error) for (name, _), own in runs.items() for run in own if name == "tiles"]
    return costs[1] <= TOKEN_BAR * costs[0] and now <= TIME_BAR * before and max(errors) <= PLANNER_BAR


def split_meets_bars(model: Path, tokens: int) -> bool:
    """In tiles, the keys and values of the whole row are most of what is left, so no bar applies."""
    runs = {
        name: [measured(f"{name}, on {ranks}", model, tokens, flags | {"context_parallel": ranks}) for ranks in (1, 2)]
        for name, flags in _WAYS.items()
    }
    shares = {name: two.activations / one.activations for name, (one, two) in runs.items()}
    print("\nA rank of two takes:", "; ".join(f"{name}, {share:.2f}" for name, share in shares.items()))
    is_planned = all(abs(run.error) <= PLANNER_BAR for own in runs.values() for run in own)
    return is_planned and all(share <= SPLIT_BAR for name, share in shares.items() if name != "in tiles")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", type=Path, help="the checkout to compare with, if not this one without tiles")
    parser.add_argument("--parts", nargs="+", default=["tiles", "split"], choices=["tiles", "split"])
    parser.add_argument("--model", default="135M", choices=SHAPES, help="whose layers get random weights")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        sys.path[:0] = [str(arguments.before)] if arguments.before else []
        sys.stdout.write(json.dumps(step(arguments.task)) + "\n")
        return
    shape, met = SHAPES[arguments.model]._replace(num_hidden_layers=arguments.layers, vocab_size=8192), []
    print("| Run | Tokens | Activations, MiB | Seconds | The planner's error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        save_description(shape, model := Path(scratch))
        save_weights(shape, model)
        if "tiles" in arguments.parts:
            met.append(tiles_meet_bars(model, shape, arguments.tokens, arguments.before, arguments.rounds))
        if "split" in arguments.parts:
            met.append(split_meets_bars(model, arguments.tokens))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
