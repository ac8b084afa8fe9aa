import json
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest
import torch
import transformers

from finetune.cli import run_command
from finetune.commands.check import comparisons
from finetune.commands.check.cases import chosen_cases
from finetune.commands.check.outcomes import Outcome
from finetune.parallel import parallelize
from finetune.training.step import TrainingStep
from tests.support.ranks import Job, run_cli
from tests.support.runs import command

ON_CPU = ("check", "--device", "cpu")


def strictly_parsed(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def by_name(report, key):
    return {each["name"]: each[key] for each in report["checks"]}


@pytest.fixture(autouse=True)
def no_file_stays(tmp_path, monkeypatch):
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith(("pymp-", "torchinductor_"))]


def test_the_table_names_versions_and_the_device_and_needs_no_network(monkeypatch, capfd):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")  # which train would refuse
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: os._exit(9))
    assert run_command([*ON_CPU, "--only", "adapters", "--skip", "adapters/dora", "--mixed_precision", "fp16"]) == 0
    _, versions, rank, _, _, row, _, total = capfd.readouterr().out.splitlines()
    assert f"torch {torch.__version__}, CUDA" in versions and f"transformers {transformers.__version__}" in versions
    assert all(name in versions for name in ("python", "cuDNN", "NCCL", "peft", "bitsandbytes", "triton"))
    assert rank.startswith("rank 0: cpu, ") and "fp16" in rank
    name, result, gap, allowed, _ = row.split()
    assert (name, result, total) == ("adapters/lora", "ok", "1 ok, 0 failed, 0 skipped")
    assert 1e-4 < float(gap) < float(allowed), "fp16's rounding"


def test_a_check_that_raises_crashes_or_hangs_hides_no_other(monkeypatch, capfd):
    fates = {
        "attention/short_rows": lambda: 1 / 0,
        "attention/rows_over_128": lambda: signal.raise_signal(signal.SIGKILL),
        "attention/rows_over_1024": lambda: time.sleep(60),
        "attention/heads_of_128": lambda: Outcome("attention/heads_of_128", math.nan, 0.1, math.inf, "No number."),
        "attention/ungrouped_heads": lambda: Outcome("attention/ungrouped_heads", skipped="Not here."),
        "attention/window": lambda: Outcome("attention/window", 0.01, 0.1),
    }
    monkeypatch.setattr(comparisons, "compare", lambda case, *_: fates[case.name]())
    assert run_command([*ON_CPU, "--only", ",".join(fates), "--json", "--timeout", "4"]) == 1
    out, err = capfd.readouterr()
    report = strictly_parsed(out)
    raised, crashed, hung, _, sound = by_name(report, "problem").values()
    assert "ZeroDivisionError" in raised and "SIGKILL" in crashed and "within 4 s" in hung and sound is None
    assert list(by_name(report, "ok").values()) == [False] * 4 + [True] and report["ok"] is False
    assert list(by_name(report, "gap").values()) == [None] * 4 + [0.01]
    assert report["skipped"] == [{"name": "attention/ungrouped_heads", "reason": "Not here."}]
    assert "Traceback" in err and "error: These checks failed: attention/short_rows, " in err


def test_sigterm_ends_the_worker_too(monkeypatch):
    monkeypatch.setattr(comparisons, "compare", lambda *_: os.kill(os.getppid(), signal.SIGTERM) or time.sleep(60))
    assert run_command(ON_CPU) == 1
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--only", "atention"], "attention/window"),
        (["--only", "parallel/ddp"], "This job has no check"),
        (["--only", "compile", "--skip", "compile"], "nothing to check"),
        (["--lr", "1"], "no flag --lr"),
        (["--device", "cuda" if torch.backends.mps.is_available() else "mps"], "is not available"),
    ],
)
def test_bad_input_is_refused(flags, said, capfd):
    assert run_command(["check", *flags]) == 2
    out, err = capfd.readouterr()
    assert said in err and not out and "Traceback" not in err


@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (1, "fsdp fsdp_qlora fsdp_experts"),
        (3, "ddp fsdp fsdp_lean fsdp_qlora fsdp_experts context context_tiles"),
        (
            8,
            "ddp fsdp fsdp_lean fsdp_qlora fsdp_experts tensor pipeline fsdp_tensor fsdp_pipeline "
            "context context_tiles context_tensor",
        ),
    ],
)
def test_the_layouts_are_those_that_the_processes_allow(processes, layouts):
    names = {case.name.removeprefix("parallel/") for case in chosen_cases(processes, only=["parallel"])}
    assert names == set(layouts.split())


def _check_in(folder, *flags):
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    tempfile.tempdir = folder
    run_cli(*ON_CPU, "--json", *flags)


def _with_faults(folder):
    step = TrainingStep.__call__

    def failing_under_fsdp(self, *arguments):
        if "FSDP" in self.layout.name and self.world.rank == 1:
            raise RuntimeError("no memory on this rank")
        return step(self, *arguments)

    def summing_nothing(_, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    TrainingStep.__call__, parallelize._sum_over_ranks = failing_under_fsdp, summing_nothing
    _check_in(folder, "--only", "parallel/ddp,parallel/fsdp,parallel/pipeline")


def test_a_failure_on_one_rank_leaves_none_waiting():
    job = Job(2, _with_faults, str(Path.cwd()))
    assert job.exit_codes() == [1, 1]
    report = strictly_parsed(job.stdout)
    assert by_name(report, "ok") == {"parallel/ddp": False, "parallel/fsdp": False, "parallel/pipeline": True}
    assert by_name(report, "gap")["parallel/ddp"] > 0.3
    assert by_name(report, "problem")["parallel/fsdp"] == "On rank 1: RuntimeError: no memory on this rank"


@pytest.mark.long
def test_every_collective_passes_between_two_nodes():
    job = Job(2, _check_in, str(Path.cwd()), "--only", "parallel,checkpoint,attention/window", nodes=2)
    assert job.exit_codes() == [0, 0], job.stdout
    report = strictly_parsed(job.stdout)
    assert report["ok"] and len(report["ranks"]) == 2 and len(report["checks"]) == 11


@pytest.mark.long
def test_every_check_but_compilation_passes():
    done = command(*ON_CPU, "--json", "--skip", "compile", "--mixed_precision", "bf16")
    assert done.returncode == 0, done.stdout
    report = strictly_parsed(done.stdout)
    assert by_name(report, "ok") == {case.name: True for case in chosen_cases(1, skip=["compile"])}
