"""Tokens per second and peak memory of finetune, transformers.Trainer and TRL, on the same rows in the same order.

    python -m benchmarks.speed [--dataset samsum.csv]

Each run is a process of its own, and the contenders take turns, so that a machine whose speed drifts treats all
alike. Exits with 1 if finetune is not at least BAR times as fast as the fastest peer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.contenders import CONTENDERS, OURS, USUAL_PEERS, Job, write_rows

BAR = 2.0

Measurement = dict[str, float]


def measure(name: str, job: Job) -> Measurement:
    command = [sys.executable, "-m", "benchmarks.contenders", name, job.to_json()]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | CONTENDERS[name].environment)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
    result: Measurement = json.loads(finished.stdout.splitlines()[-1])
    return result


def check_same_work(results: dict[str, list[Measurement]]) -> None:
    ours = results[OURS][0]
    for name, rounds in results.items():
        theirs = rounds[0]
        if theirs["tokens"] != ours["tokens"] or abs(theirs["loss"] / ours["loss"] - 1) > 0.02:
            sys.exit(f"{name} did not do the same work as {OURS}: {theirs} against {ours}")


def report(results: dict[str, list[Measurement]]) -> dict[str, float]:
    """Print the table, and return how many times as fast we are as each contender: the median over the rounds."""
    table = Table("contender", "tokens/s", "peak GiB", "loss", "our speed", "(range)", "our memory", box=None)
    speedups = {}
    for name, rounds in results.items():
        pairs = list(zip(results[OURS], rounds, strict=True))
        ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
        speedups[name] = median(ratios)
        table.add_row(
            name,
            f"{median(run['tokens'] / run['seconds'] for run in rounds):,.0f}",
            f"{median(run['peak_bytes'] for run in rounds) / 2**30:.2f}",
            f"{rounds[0]['loss']:.3f}",
            f"{speedups[name]:.2f}x",
            f"{min(ratios):.2f}-{max(ratios):.2f}",
            f"{median(ours['peak_bytes'] / theirs['peak_bytes'] for ours, theirs in pairs):.2f}x",
        )
    Console(width=120).print(table)
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", default="samsum_dataset", help="a file of SAMSum rows; by default, the Hub's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="timed steps in each run")
    parser.add_argument("--warmup", type=int, default=2, help="untimed steps before them")
    parser.add_argument("--peers", nargs="+", default=USUAL_PEERS, choices=[*CONTENDERS.keys() - {OURS}, "all"])
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps, arguments.warmup) < 1:
        parser.error("--rounds, --steps and --warmup must be at least 1")
    names = list(CONTENDERS) if "all" in arguments.peers else [OURS, *arguments.peers]

    results: dict[str, list[Measurement]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(arguments.model, arguments.dataset, arguments.warmup, arguments.steps, scratch)
        write_rows(job)
        for number in range(arguments.rounds):
            for name in names if number % 2 == 0 else reversed(names):
                run = measure(name, job)
                results[name].append(run)
                print(f"round {number + 1}: {name}: {run['tokens'] / run['seconds']:,.0f} tokens/s", file=sys.stderr)
    check_same_work(results)
    speedups = report(results)
    peers = [name for name in names if name != OURS and not CONTENDERS[name].environment]
    if peers:
        fastest = min(peers, key=speedups.__getitem__)
        print(f"\n{speedups[fastest]:.2f}x the fastest peer, {fastest}. The bar is {BAR}x.")
        sys.exit(speedups[fastest] < BAR)


if __name__ == "__main__":
    main()
