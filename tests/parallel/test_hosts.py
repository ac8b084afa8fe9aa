"""Jobs that cross hosts, with a real torchrun on each."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import finetune
from tests.support.hosts import rendezvous, two_hosts
from tests.support.oracle import assert_steps_match, assert_tensors_match
from tests.support.ranks import free_port
from tests.support.runs import flags, metrics, record_of, saved_weights
from tests.support.tiny import ROOT

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")]

SILENCE = 8
IMPATIENT = f"""
from finetune import cli
from finetune.tracking import folder
from finetune.parallel import heartbeat

heartbeat.SECONDS_OF_SILENCE = {SILENCE}
folder._SECONDS_FOR_SHARED_STORAGE = 2
cli.entry_point()
"""
NOTING = """
import os, pathlib

def format_row(row):
    pathlib.Path(f"formatted by {os.environ.get('LOCAL_RANK')}").touch()
    return {"prompt": row["dialogue"], "completion": row["summary"]}
"""


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


@pytest.fixture
def impatient():
    """The command, with seconds in place of its minutes of waiting."""
    Path("impatient.py").write_text(IMPATIENT)
    return Path("impatient.py").absolute()


@pytest.fixture
def settings(settings, brief_files):
    return settings | brief_files | {"output_dir": str(Path("out").absolute()), "enable_fsdp": True}


def assert_same_as_one_process(settings, processes):
    rows = settings["batch_size_training"] * processes
    alone = settings | {"batch_size_training": rows, "output_dir": "alone", "enable_fsdp": False, "save_steps": 0}
    finetune.main(**alone)
    assert_steps_match(metrics("out"), [line for line in record_of("alone") if "loss" in line])
    assert_tensors_match(saved_weights(settings), saved_weights(alone))


def submit(hosts, settings, processes):
    """Run the Slurm recipe, and start on each host what it gives to srun, cut down to this machine.

    Returns a function that starts it again on one host.
    """
    slurm = f"""
        scontrol() {{ [ "$*" = "show hostnames both" ] && printf '%s\\n' {hosts[0].address} {hosts[1].address}; }}
        srun() {{ env -0 > environment; printf '%s\\0' "$@" > command; }}
        source "$0" "$@"
    """
    job = os.environ | {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": "2", "SLURM_JOB_ID": "7"}
    recipe = [ROOT / "recipes" / "multi_node.slurm", settings["dataset"], settings["output_dir"]]
    subprocess.run(["bash", "-c", slurm, *recipe], env=job, check=True)
    environment = [each.split("=", 1) for each in Path("environment").read_text().split("\0")[:-1]]
    program, *arguments = Path("command").read_text().split("\0")[:-1]
    assert program == "torchrun"
    Path("tiny.yaml").write_text(
        json.dumps({name: settings[name] for name in settings.keys() - {"dataset", "output_dir"}})
    )
    for flag, value in {"--nproc_per_node": processes, "--config": Path("tiny.yaml").absolute()}.items():
        arguments[arguments.index(flag) + 1] = str(value)
    if not hosts[0].cable:  # on loopback, the recipe's port may be taken
        arguments[arguments.index("--rdzv_endpoint") + 1] = f"{hosts[0].address}:{free_port()}"
    for host in hosts:
        host.torchrun(*arguments, environment=environment)
    return lambda host: host.torchrun(*arguments, environment=environment)


def assert_all_succeed(hosts):
    assert [host.exit_code() for host in hosts] == [0, 0], "\n".join(host.log for host in hosts)


def errors(host):
    return [line for line in host.log.splitlines() if line.startswith("error: ")]


def test_the_slurm_recipe_shards_within_hosts_that_each_prepare_the_data_once(hosts, settings):
    Path("noting.py").write_text(NOTING)
    settings |= {"batch_size_training": 1, "save_steps": 2, "formatting_func": f"{Path.cwd()}/noting.py:format_row"}
    submit(hosts, settings | {"sharding_strategy": "HYBRID_SHARD"}, processes=2)
    assert_all_succeed(hosts)
    assert json.loads(Path("out/run.json").read_text())["execution"]["layout"] == "2 replicas of FSDP over 2 processes"
    assert_same_as_one_process(settings, processes=4)
    for host in hosts:
        assert [path.name for path in host.folder.glob("formatted by *")] == ["formatted by 0"]
        assert len(list(host.folder.glob("cache/finetune/tokens/*/samples.arrow"))) == 2  # to train and to evaluate


def test_a_killed_host_comes_back_and_the_job_goes_on(hosts, settings):
    settings |= {"batch_size_training": 2, "save_steps": 2, "num_epochs": 8}
    start = submit(hosts, settings, processes=1)
    hosts[0].wait_until(Path("out/checkpoint-2").exists)
    hosts[1].kill()
    hosts[0].wait_until(lambda: errors(hosts[0]))
    start(hosts[1])
    assert_all_succeed(hosts)
    [error] = errors(hosts[0])
    assert f"on the host {hosts[1].name}" in error and "Traceback" not in hosts[0].log
    assert "Resuming from" in hosts[0].log + hosts[1].log
    assert_same_as_one_process(settings, processes=2)


@pytest.mark.exhaustive
def test_slurms_warning_saves_the_step_and_the_next_submission_goes_on(hosts, settings):
    settings |= {"batch_size_training": 2, "num_epochs": 8}
    submit(hosts, settings, processes=1)
    hosts[0].wait_until(Path("out/checkpoint-3").exists)
    for host in hosts:
        host.agent.terminate()
    assert all(host.exit_code() for host in hosts)
    last = metrics("out")[-1]["step"]
    assert (hosts[0].log + hosts[1].log).count(f"Stopped after step {last}, which is saved") == 1
    submit(hosts, settings, processes=1)
    assert_all_succeed(hosts)
    assert f"Resuming from {settings['output_dir']}/checkpoint-{last}," in hosts[0].log + hosts[1].log
    assert_same_as_one_process(settings, processes=2)


@pytest.mark.parametrize(
    "silent", [pytest.param(0, id="first"), pytest.param(1, id="second", marks=pytest.mark.exhaustive)]
)
def test_a_silent_host_is_named(hosts, settings, impatient, silent):
    """The first host's torchrun holds the store. Where a cable is cut, both sides live to say what they have lost."""
    for host, options in zip(hosts, rendezvous(hosts), strict=True):
        host.torchrun(*options, impatient, *flags(settings | {"batch_size_training": 2, "num_epochs": 1000}))
    hosts[0].wait_until(Path("out/checkpoint-3").exists)
    hosts[silent].fall_silent()
    since = time.monotonic()
    for rank in (0, 1) if hosts[0].cable else (1 - silent,):
        host, other = hosts[rank], hosts[1 - rank]
        host.wait_until(partial(errors, host))
        assert time.monotonic() - since < SILENCE + 30
        [error] = errors(host)
        assert error.startswith(f"error: Rank {1 - rank} on the host {other.name}")
        assert f"has not answered for {SILENCE} seconds" in error and "--resume_from_checkpoint auto" in error
        assert host.exit_code() == 1


def test_an_output_folder_that_is_not_shared_is_refused(hosts, settings, impatient):
    for host, options in zip(hosts, rendezvous(hosts), strict=True):
        host.torchrun(*options, impatient, *flags(settings | {"output_dir": "own"}))
    assert [host.exit_code() for host in hosts] == [1, 1]
    [error] = errors(hosts[0]) + errors(hosts[1])
    assert f"Rank 1 on the host {hosts[1].name} does not see the same own" in error and "shared storage" in error
    if hosts[0].name != hosts[1].name:
        [quiet], [loud] = ([host for host in hosts if bool(errors(host)) == has] for has in (False, True))
        assert quiet.log.count(f"The log on the host {loud.name} says why") == 1
    assert "rows read" not in hosts[0].log  # which comes before the weights
    assert [sorted(path.name for path in host.folder.iterdir() if path.name != "hosts") for host in hosts] == [
        ["cache", "log", "tmp"]
    ] * 2
