"""`finetune generate` for 100 SAMSum rows: on 1 and on 2 single-threaded processes, and beside an earlier checkout.

    python -m benchmarks.generation --dataset samsum.csv [--checkpoint RUN] [--against FOLDER]

The time of the same command for one token of one row is taken off, so that starting and loading do not count. The
contenders take turns. Exits with 1 if a bar is missed.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.works import count

ROWS, NEW_TOKENS = 100, 64
BARS = {("2 processes", "1 process"): 1.6, ("this checkout", "earlier checkout"): 1.0}


def seconds_of(launcher: list[str], checkout: Path, environment: dict[str, str], flags: list[str]) -> float:
    started = time.perf_counter()
    command = [sys.executable, *launcher, "-m", "finetune", "generate", *flags]
    finished = subprocess.run(command, cwd=checkout, env=os.environ | environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr[-3000:])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", type=Path, required=True, help="a CSV file of SAMSum rows")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a whole path")
    parser.add_argument("--against", type=Path, help="a checkout of an earlier commit")
    parser.add_argument("--rounds", type=count, default=3)
    arguments, here, single = parser.parse_args(), Path(__file__).parents[1], {"OMP_NUM_THREADS": "1"}
    contenders = {
        "1 process": ([], here, single),
        "2 processes": (["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"], here, single),
    }
    if arguments.against:
        contenders |= {"this checkout": ([], here, {}), "earlier checkout": ([], arguments.against, {})}
    with arguments.dataset.open(encoding="utf-8", newline="") as file:
        rows = [
            {"dialogue": row["dialogue"], "prompt": f"Summarize:\n{row['dialogue']}"} for row in csv.DictReader(file)
        ]
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as asked:
        print(*map(json.dumps, rows[:ROWS]), sep="\n", file=asked, flush=True)
        whole = ["--checkpoint", arguments.checkpoint, "--dataset", asked.name, "--max_new_tokens", str(NEW_TOKENS)]
        start = [*whole[:2], "--prompt", "Hi", "--max_new_tokens", "1"]
        for number in range(arguments.rounds):
            for name in contenders if number % 2 == 0 else reversed(contenders):
                starting, total = (seconds_of(*contenders[name], flags) for flags in (start, whole))
                seconds[name].append(total - starting)
                print(f"round {number + 1}: {name}: {total:.1f} s, less {starting:.1f} s", file=sys.stderr)
    missed = False
    for (fast, slow), bar in BARS.items():
        if fast in seconds:
            ratios = [other / own for own, other in zip(seconds[fast], seconds[slow], strict=True)]
            times = f"{fast}: {median(seconds[fast]):.1f} s; {slow}: {median(seconds[slow]):.1f} s"
            print(f"{times}; {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
            missed |= median(ratios) < bar
    sys.exit(missed)


if __name__ == "__main__":
    main()
