"""`--auto` beside the best of a sweep over 6 learning rates, and that sweep beside 6 separate runs.

    python -m benchmarks.auto --dataset samsum.csv [--tasks tickets json chat] [--separate]

The JSON and the chats are made from the openings of SAMSum's dialogues. Exits with 1 if a bar is missed.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.works import SMOLLM

RATES = [1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3]
TRAINED, HELD_OUT, LONGEST_LINE = 100, 40, 60
TICKETS = Path(__file__).parents[1] / "data" / "tickets"

Lines = list[tuple[str, str]]


def as_json(lines: Lines) -> dict[str, Any] | None:
    first = lines[:2]
    facts = {"from": first[0][0], "to": first[1][0], "asks": "?" in first[0][1], "words": len(first[0][1].split())}
    return {"prompt": "".join(f"{who}: {said}\n" for who, said in first), "completion": json.dumps(facts)}


def as_chat(lines: Lines) -> dict[str, Any] | None:
    speakers = [who for who, _ in lines]
    if speakers[:2] != speakers[2:] or speakers[0] == speakers[1]:
        return None
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": line[1]} for at, line in enumerate(lines)]}


def task_flags(task: str, dataset: Path, folder: Path) -> list[str]:
    files = [TICKETS / "train.csv", TICKETS / "test.csv"]
    if task != "tickets":
        with dataset.open(encoding="utf-8", newline="") as file:
            openings = [re.findall(r"^(\w+): (.+?)\s*$", row["dialogue"], re.M)[:4] for row in csv.DictReader(file)]
        brief = (lines for lines in openings if len(lines) == 4 and all(len(said) < LONGEST_LINE for _, said in lines))
        rows = list(filter(None, map(as_json if task == "json" else as_chat, brief)))
        files = [folder / "train.json", folder / "test.json"]
        for path, own in zip(files, (rows[:TRAINED], rows[TRAINED:][:HELD_OUT]), strict=True):
            path.write_text(json.dumps(own), encoding="utf-8")
    model = f"{SMOLLM}-Instruct" if task == "chat" else SMOLLM
    return ["--model_name", model, "--dataset", str(files[0]), "--eval_dataset", str(files[1]), "--auto"]


def clock() -> float:
    """With one thread it counts the runs' CPU time, which other work on the machine hardly changes."""
    return sum(os.times()[2:4]) if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter()


def timed(arguments: list[str], folder: Path, result: str) -> tuple[dict[str, Any], float]:
    started = clock()
    command = [sys.executable, "-m", "finetune", *arguments, "--output_dir", str(folder)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr[-3000:])
    print(finished.stdout[-700:], file=sys.stderr, flush=True)
    return json.loads((folder / result).read_text()), clock() - started


def meets_bars(task: str, flags: list[str], folder: Path, runs_separately: bool) -> bool:
    auto, auto_seconds = timed(flags, folder / "auto", "eval_metrics.json")
    auto_rate = json.loads((folder / "auto" / "run.json").read_text())["settings"]["lr"]
    sweep, seconds = timed(["sweep", *flags, "--grid", json.dumps({"lr": RATES})], folder / "sweep", "sweep.json")
    [best] = (trial for trial in sweep["trials"] if trial["folder"] == sweep["best"])
    rate, loss = best["settings"]["lr"], best["eval_loss"]
    print(
        f"{task}: --auto {auto['eval_loss']:.4f}; the sweep's best {loss:.4f}, at {rate:g}, in {seconds:.0f} s",
        flush=True,
    )
    is_near = auto["eval_loss"] <= loss + max(0.02 * loss, 0.02)
    if not runs_separately:
        return is_near
    apart = {auto_rate: (auto, auto_seconds)} if auto_rate in RATES else {}
    for each in (each for each in RATES if each != auto_rate):
        apart[each] = timed([*flags, "--lr", str(each)], folder / str(each), "eval_metrics.json")
    losses, total = (
        {each: round(own["eval_loss"], 4) for each, (own, _) in apart.items()},
        sum(s for _, s in apart.values()),
    )
    print(
        f"{task}: separate runs {losses}, in {total:.0f} s. The sweep took {seconds / total:.2f} of that.", flush=True
    )
    return is_near and seconds <= total / 2 and min(losses, key=losses.__getitem__) == rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", type=Path, required=True, help="a CSV file of SAMSum rows")
    parser.add_argument("--tasks", nargs="+", default=["tickets", "json", "chat"], choices=["tickets", "json", "chat"])
    parser.add_argument("--separate", action="store_true", help="also train each rate to the end, in a run of its own")
    arguments, met = parser.parse_args(), []
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            flags = task_flags(task, arguments.dataset, Path(scratch))
            met.append(meets_bars(task, flags, Path(scratch), arguments.separate))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
