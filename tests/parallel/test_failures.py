"""No launcher watches these jobs, so the ranks have to end each other."""

import ctypes
import os
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import finetune
from finetune import cli
from finetune.commands import plan
from finetune.errors import InputError
from finetune.parallel import heartbeat
from finetune.parallel.job import job_store
from finetune.training.optimizers import Update
from tests.support.ranks import Job, run_cli
from tests.support.runs import flags, metrics
from tests.support.tiny import demo_rows, write_jsonl


def fail_on_rank_1(*arguments):
    """Rank 0 waits in a collective, and rank 2 is stuck as it would be in NCCL."""
    update = Update.__call__

    def faulty(self, step, *others):
        if step == 2 and self._world.rank == 1:
            raise RuntimeError("a fault on one rank")
        if step == 2 and self._world.rank == 2:
            time.sleep(1000)
        return update(self, step, *others)

    Update.__call__ = faulty
    run_cli(*arguments)


def test_an_error_on_one_rank_ends_all_and_is_shown_once(settings):
    job = Job(3, fail_on_rank_1, *flags(settings | {"batch_size_training": 1, "save_steps": 1}))
    assert job.exit_codes(timeout=120) == [1, 1, 1]
    assert job.stderr.count("Traceback") == job.stderr.count("RuntimeError: a fault on one rank") == 1
    assert "Rank 1 failed" in job.stderr


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"num_epoch": 1}, 2, "Did you mean --num_epochs"),
        ({"dataset": "bad.csv"}, 2, "has no column"),
        ({"lr": 1e30, "run_validation": False, "enable_fsdp": True}, 1, "no update was made"),
    ],
)
def test_an_error_on_all_ranks_is_shown_once(settings, change, code, message):
    Path("bad.csv").write_text("a,b\n1,2\n")
    job = Job(2, run_cli, *flags(settings | change))
    assert job.exit_codes() == [code, code]
    assert job.stderr.count(message) == 1 and "Traceback" not in job.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_stops_all_after_a_save(settings, number):
    job = Job(2, run_cli, *flags(settings | {"num_epochs": 1000, "enable_fsdp": True, "save_model": False}))
    while job.running and not (
        Path("out/metrics.jsonl").exists() and Path("out/metrics.jsonl").read_text().count("\n") > 1
    ):
        time.sleep(0.05)
    os.kill(job.processes[1].pid, number)
    assert job.exit_codes() == [1, 1]
    assert Path(f"out/checkpoint-{metrics('out')[-1]['step']}/checkpoint.json").exists()
    assert job.stderr.count("torchrun --nproc_per_node 2 -m finetune") == 1 and "Traceback" not in job.stderr


SILENCE = 6


def hold_the_gil():
    ctypes.PyDLL(None).sleep(2 * SILENCE)


def sleep_behind_a_firewall():
    time.sleep(2 * SILENCE)


def freeze():
    signal.raise_signal(signal.SIGSTOP)


def die():
    signal.raise_signal(signal.SIGKILL)


def refuse_knock(_):
    raise ConnectionRefusedError


def train_with_mishap(mishap, ranks, arguments):
    update, heartbeat.SECONDS_OF_SILENCE = Update.__call__, SILENCE
    if mishap is sleep_behind_a_firewall:
        heartbeat.Heartbeat._knock = refuse_knock

    def interrupted(self, step, *others):
        if step == 2 and self._world.rank in ranks:
            Path("mishap").touch()
            mishap()
        return update(self, step, *others)

    Update.__call__ = interrupted
    run_cli(*arguments)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mishap", "rank", "message", "times"),
    [
        (die, 1, " was killed or has crashed", 1),
        (freeze, 2, f" has not answered for {SILENCE} seconds", 1),
        (die, 0, ", or its launcher, is gone", 2),  # with the store, so each of the others says so
        (freeze, 0, f", or its launcher, has not answered for {SILENCE} seconds", 2),
    ],
    ids=["killed", "frozen", "first killed", "first frozen"],
)
def test_a_lost_rank_is_named_and_ends_the_others(settings, mishap, rank, message, times):
    job = Job(3, train_with_mishap, mishap, [rank], flags(settings | {"batch_size_training": 1, "enable_fsdp": True}))
    others = job.processes[:rank] + job.processes[rank + 1 :]
    for process in others:
        process.join(120)
    seconds, codes = time.time() - Path("mishap").stat().st_mtime, [process.exitcode for process in others]
    job.kill()
    assert codes == [1, 1] and seconds < SILENCE + 30 and "Traceback" not in job.stderr, job.stderr
    assert job.stderr.count(f"error: Rank {rank} on the host {socket.gethostname()}{message}") == times, job.stderr


@pytest.mark.long
@pytest.mark.parametrize("mishap", [hold_the_gil, sleep_behind_a_firewall])
def test_a_busy_rank_is_waited_for(settings, mishap):
    job = Job(2, train_with_mishap, mishap, [1], flags(settings | {"batch_size_training": 2}))
    assert job.exit_codes() == [0, 0], job.stderr
    assert Path("mishap").exists() and len(metrics("out")) == 6


@pytest.mark.exhaustive
def test_a_job_that_is_suspended_as_a_whole_goes_on(settings):
    job = Job(2, train_with_mishap, freeze, [0, 1], flags(settings | {"batch_size_training": 2}))
    while job.running and not Path("mishap").exists():
        time.sleep(0.05)
    time.sleep(2 * SILENCE)
    for process in job.processes:
        os.kill(process.pid, signal.SIGCONT)
    assert job.exit_codes() == [0, 0], job.stderr
    assert len(metrics("out")) == 6


def start_without_rank_1():
    finetune.parallel.job.SECONDS_TO_JOIN = 2
    if os.environ["RANK"] == "1":  # it reaches the store, and no further
        next(dist.rendezvous("env://"))
    else:
        run_cli("--version")


def test_a_rank_that_never_joins_is_named():
    job = Job(2, start_without_rank_1)
    assert job.exit_codes() == [1, 0] and "have not joined the job in 2 seconds: 1. Check" in job.stderr


def finish_after_rank_0():
    cli._dispatch = lambda _: time.sleep(5 * int(os.environ["RANK"]))
    run_cli()


@pytest.mark.long
def test_the_first_rank_keeps_the_store_for_one_that_finishes_late():
    job = Job(2, finish_after_rank_0)
    assert job.exit_codes() == [0, 0], job.stderr


def prepares_data(settings):
    calls, load_splits = [], plan.load_splits
    plan.load_splits = lambda *arguments: calls.append(1) or load_splits(*arguments)
    return len(finetune.prepare(**settings).train_dataloader.dataset), len(calls)


def test_data_is_prepared_once_per_node(settings):
    assert Job(4, prepares_data, settings, nodes=2).results() == [(11, 1), (11, 0), (11, 1), (11, 0)]


def prepares_while_rank_1_connects_slowly(settings):
    """Without a launcher, rank 0 hosts the store, which a rank reads until it has reached all the others."""
    new_group = dist.new_group

    def slow(*arguments, **options):
        group = new_group(*arguments, **options)
        if dist.get_rank() == 1:
            time.sleep(1.5)
            job_store().check(["an address"])
        return group

    dist.new_group = slow
    return len(finetune.prepare(**settings).train_dataloader.dataset)


def test_the_first_rank_stays_until_all_have_connected(settings):
    assert Job(2, prepares_while_rank_1_connects_slowly, settings).results() == [11, 11]


def refusal_with_own_file(settings, flag):
    with pytest.raises(InputError) as error:
        finetune.prepare(**settings | {flag: f"node{os.environ['GROUP_RANK']}.jsonl"})
    return str(error.value)


@pytest.mark.parametrize("flag", ["dataset", "eval_dataset"])
def test_nodes_with_different_data_are_refused(settings, flag):
    for node in (0, 1):
        write_jsonl(f"node{node}.jsonl", demo_rows("train")[node : node + 8])
    assert all("different data" in each for each in Job(2, refusal_with_own_file, settings, flag, nodes=2).results())


def timeouts_of_all_groups(settings):
    finetune.prepare(**settings)
    return {group._get_backend(torch.device("cpu")).options._timeout for group in dist.distributed_c10d._world.pg_map}


def test_ranks_wait_for_hours_for_each_others_long_rows(settings):
    long = settings | {"context_length": 40_000, "batching_strategy": "padding", "context_parallel": 2}
    assert Job(2, timeouts_of_all_groups, long | {"enable_fsdp": True}).results() == [{timedelta(hours=12)}] * 2


def train_on_own_disk(settings):
    finetune.tracking.folder._SECONDS_FOR_SHARED_STORAGE = 0
    finetune.commands.trainable.build_model = None  # no weights may load
    os.chdir(f"disk{os.environ['RANK']}")
    run_cli(*flags(settings))


def test_nodes_without_shared_storage_are_refused_before_training(settings):
    for rank in (0, 1):
        finetune.main(**settings | {"output_dir": f"disk{rank}/out", "max_train_step": 1})
    job = Job(2, train_on_own_disk, settings | {"overwrite_output_dir": True}, nodes=2)
    assert job.exit_codes() == [2, 2] and "on shared storage" in job.stderr


@pytest.mark.parametrize(
    ("resumed", "message"),
    [("auto", "does not see the same out"), ("out", "does not see out/checkpoint-1")],
)
def test_a_checkpoint_that_one_node_cannot_see_is_not_taken_for_damaged(settings, resumed, message):
    finetune.main(**settings | {"output_dir": "disk0/out", "max_train_step": 1})
    Path("disk1/out").mkdir(parents=True)
    before = sorted(Path("disk0").rglob("*"))
    output_dir = "out" if resumed == "auto" else str(Path("shared").absolute())
    job = Job(2, train_on_own_disk, settings | {"resume_from_checkpoint": resumed, "output_dir": output_dir}, nodes=2)
    assert job.exit_codes() == [2, 2] and message in job.stderr and "damaged" not in job.stderr, job.stderr
    assert sorted(Path("disk0").rglob("*")) == before
