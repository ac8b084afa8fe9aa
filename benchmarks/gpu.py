"""Prove and time finetune on a GPU: `finetune check`, the tests marked `gpu`, then a benchmark against TRL.

    python -m benchmarks.gpu [--minutes 9.5] [--output runs/gpu] [--small]

It runs from the checkout, installs nothing and needs no network. What the host lacks comes from wheels/, which
`python -m benchmarks.wheels` fills on another machine. Exits with 1 if anything fails. See docs/gpu.md.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import wheels
from benchmarks.cases import CASES, SMALL_CASES, Case
from benchmarks.comparison import Comparison
from benchmarks.results import FAILED, PASSED, Outcome, Results, Stage
from benchmarks.worker import Failed, OutOfTime, Worker
from benchmarks.works import count, dtype_of, fastest_precision

STAGES = ["check", "tests", "benchmark"]
_MOST_OF_THE_TIME = 1 / 3  # for one command, so that one that hangs leaves time for the others
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "trl")


def describe_machine() -> dict[str, Any]:
    import torch

    import finetune.commands.train  # noqa: F401  # a package that is missing shows here, and not in every stage
    from finetune.forward.flash_attention import has_flash
    from finetune.memory.capacity import capacity

    gpus, precision = torch.cuda.device_count(), fastest_precision()
    device = torch.device("cuda" if gpus else "cpu")
    found = {
        "device": torch.cuda.get_device_name() if gpus else platform.machine(),
        "GPUs": gpus,
        "GiB": round(capacity(device, 1) / 2**30, 1),
        "precision": precision,
        "flash": has_flash(device, dtype_of(precision)),
        "python": platform.python_version(),
    }
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def commands(stages: list[str], gpus: int, is_small: bool = False) -> dict[str, list[str]]:
    found, check = {}, ["-m", "finetune", "check"]
    if is_small:
        check += ["--skip", "compile"]  # which takes a CPU longer than all the other checks
    if "check" in stages:
        found["check"] = check
        if gpus > 1:
            found["check-torchrun"] = [
                "-m",
                "torch.distributed.run",
                "--standalone",
                f"--nproc-per-node={gpus}",
                *check,
            ]
    if "tests" in stages:
        # Other files import packages that a host need not have.
        files = [path for path in sorted(wheels.ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        options = ["-q", "--tb=short", "--show-capture=stderr", "--durations=5", "-p", "no:cacheprovider"]
        found["tests"] = ["-m", "pytest", "-m", "gpu", *options, *map(str, files)]
    return found


def run_stage(arguments: list[str], log: Path, seconds: float) -> Stage:
    if seconds <= 0:
        return Stage()
    started = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=wheels.ROOT, stdout=file, stderr=file, start_new_session=True
        )
    try:
        code = process.wait(seconds)
        note = log.read_text(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        code, note = 1, "It was stopped. Raise --minutes, or run it alone with --stages."
    finally:
        _end_group(process)
    return Stage(FAILED if code else PASSED, time.monotonic() - started, note)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """torchrun's ranks are not in its group, so it gets a moment to end them."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(3)


def set_environment(scratch: Path) -> None:
    """For the processes that this one starts. They reach for no network, and leave their caches in the scratch."""
    sys.path.insert(0, site := str(scratch / "site"))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [site, str(wheels.ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # of the locks of workers that were killed
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        **{name: str(scratch / name) for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")},
    }


def prove_and_time(arguments: argparse.Namespace, cases: list[Case], scratch: Path, stack: ExitStack) -> Results:
    budget, output = 60 * arguments.minutes, arguments.output.absolute()
    deadline = time.monotonic() + budget
    output.mkdir(parents=True, exist_ok=True)
    (log := output / "benchmark.log").write_text("")
    notes = wheels.unpack(wheels.FOLDER, scratch / "site")
    set_environment(scratch)

    def new_worker(**environment: str) -> Worker:
        return stack.enter_context(closing(Worker(log, deadline, environment)))

    ours = new_worker()
    try:
        machine = ours(describe_machine)
    except Failed as error:
        remedy = "If a package is missing, carry it: python -m benchmarks.wheels [NAME ...]"
        sys.exit("\n".join([*notes, f"finetune cannot run here. {error}", remedy]))
    except OutOfTime:
        sys.exit("The time ended while finetune was imported. Raise --minutes.")
    if not (machine["GPUs"] or arguments.small):
        sys.exit("torch finds no CUDA device. Add --small to try the command on a CPU.")

    stages = commands(arguments.stages, machine["GPUs"], arguments.small)
    outcomes = {case.name: Outcome() for case in cases}
    results = Results(output, machine, notes, {name: Stage() for name in stages}, outcomes)
    results.save()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # Trainer would take all that it sees
    comparison = Comparison(cases, results, scratch, ours, lambda: new_worker(CUDA_VISIBLE_DEVICES=first_gpu))
    with comparison.getting_ready():
        for name, command in stages.items():
            print(f"Running {name}, into {output / name}.log", flush=True)
            limit = budget * _MOST_OF_THE_TIME if cases else budget
            stage = run_stage(command, output / f"{name}.log", min(limit, deadline - time.monotonic()))
            results.stages[name] = stage
            results.save()
            print(f"{name}: {stage.status}. {stage.note}", flush=True)
    comparison.run(arguments.rounds)
    results.save()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="what is not done by then is named, and left out")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="the folder for results and logs")
    parser.add_argument("--small", action="store_true", help="a tiny model, which proves the command on a CPU too")
    parser.add_argument("--stages", nargs="+", default=STAGES, choices=STAGES)
    parser.add_argument("--cases", nargs="+", metavar="CASE", help="only these, such as 8B-qlora-long")
    parser.add_argument("--rounds", type=count, default=3, help="of each case, as far as the time goes")
    arguments = parser.parse_args()
    known = {case.name: case for case in (SMALL_CASES if arguments.small else CASES)}
    if unknown := [name for name in arguments.cases or () if name not in known]:
        parser.error(f"there is no case {unknown[0]}. Choose from: {' '.join(known)}")
    names = dict.fromkeys(arguments.cases or known) if "benchmark" in arguments.stages else ()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the weights are removed
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as stack:
        results = prove_and_time(arguments, [known[name] for name in names], Path(scratch), stack)
        print(f"\n{results.text()}\n\nResults and logs are in {results.folder}.", flush=True)
    sys.exit(not results.ok)


if __name__ == "__main__":
    main()
