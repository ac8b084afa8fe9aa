"""The real launchers: torchrun, accelerate launch and notebook_launcher."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from transformers import TrainerState

import finetune
from tests.support import scenarios
from tests.support.oracle import assert_steps_match, assert_tensors_match
from tests.support.ranks import Job, free_port
from tests.support.runs import flags, metrics, python, record_of, saved_weights, train_each, weights_file

SCENARIOS = {
    "bf16_weights": ({"model_dtype": "bf16"}, "bfloat16", "bfloat16"),
    "bf16_compute": ({}, "float32", "bfloat16"),  # from the launcher's config
    "fp16_compute": ({"mixed_precision": "fp16"}, "float32", "float16"),
    "accumulation": (
        {"mixed_precision": "no", "batch_size_training": 1, "gradient_accumulation_steps": 2, "save_steps": 2},
        "float32",
        "float32",
    ),
}
SCENARIOS["resumed"] = (
    SCENARIOS["accumulation"][0] | {"resume_from_checkpoint": "accumulation/checkpoint-2"},
    "float32",
    "float32",
)
PRECISION_FLAGS = {"mixed_precision", "model_dtype"}
FSDP_CONFIG = {"fsdp_version": 2, "fsdp_reshard_after_forward": True, "fsdp_offload_params": True}
LAUNCHES = {
    "ddp": ({"distributed_type": "MULTI_GPU", "mixed_precision": "bf16"}, None),
    "fsdp": ({"distributed_type": "FSDP", "mixed_precision": "bf16", "fsdp_config": FSDP_CONFIG}, None),
    "zero3": (
        {"distributed_type": "MULTI_GPU", "mixed_precision": "no"},
        {
            "zero_optimization": {"stage": 3, "overlap_comm": True},
            "bf16": {"enabled": True},
            "train_batch_size": "auto",
        },
    ),
}


def accelerate_launch(config, *arguments):
    Path("accelerate.yaml").write_text(yaml.dump({"compute_environment": "LOCAL_MACHINE", "num_processes": 2} | config))
    options = ["--config_file", "accelerate.yaml", "--main_process_port", free_port()]
    finished = python("-m", "accelerate.commands.launch", *options, *arguments)
    assert finished.returncode == 0, finished.stderr
    return finished


def assert_same_as_one_process(settings, folder):
    alone = settings | {"batch_size_training": 4, "output_dir": "alone", "mixed_precision": "no"}
    finetune.main(**alone)
    assert_steps_match(metrics(folder), [line for line in record_of("alone") if "loss" in line])
    assert_tensors_match(saved_weights({"output_dir": folder}), saved_weights(alone))


@pytest.mark.exhaustive
@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_scenarios_under_accelerate(settings, brief_files, launch):
    config, zero = LAUNCHES[launch]
    del settings["mixed_precision"]
    settings |= brief_files | {"batch_size_training": 2, "lr_scheduler": "linear"}
    Path("zero.json").write_text(json.dumps(zero))
    shared = settings | ({"deepspeed": "zero.json"} if zero else {})
    Path("runs.json").write_text(
        json.dumps([shared | case[0] | {"output_dir": name} for name, case in SCENARIOS.items()])
    )
    finished = accelerate_launch(config, scenarios.__file__, "runs.json")

    assert finished.stderr.count("DeepSpeed itself does not run") == (len(SCENARIOS) if zero else 0)
    assert_same_as_one_process(settings, "accumulation")
    for name, (changes, weights, compute) in SCENARIOS.items():
        held = {"sharded": launch != "ddp", "weights": f"torch.{weights}", "compute": [f"torch.{compute}"]}
        assert [json.loads(Path(name, f"rank{rank}.json").read_text()) for rank in (0, 1)] == [held, held]
        assert math.isfinite(json.loads(Path(name, "eval_metrics.json").read_text())["eval_loss"])
        precision = {"mixed_precision": "bf16"} | {key: changes[key] for key in changes.keys() & PRECISION_FLAGS}
        finetune.main(
            **settings | precision | {"batch_size_training": 4, "output_dir": "alone", "overwrite_output_dir": True}
        )
        for key, noise in (("loss", 0.01), ("grad_norm", 0.05)):
            assert [line[key] for line in metrics(name)] == pytest.approx(
                [line[key] for line in metrics("alone")], rel=noise
            )
    first, resumed = (
        [entry["learning_rate"] for entry in TrainerState.load_from_json(path).log_history if "learning_rate" in entry]
        for path in ("accumulation/checkpoint-6/trainer_state.json", "resumed/checkpoint-6/trainer_state.json")
    )
    assert first == resumed and len(set(first)) == 6
    assert weights_file("resumed") == weights_file("accumulation")


def test_the_command_under_accelerate(settings):
    fsdp = {"fsdp_version": 1, "fsdp_reshard_after_forward": "SHARD_GRAD_OP", "fsdp_offload_params": True}
    config = {"distributed_type": "FSDP", "fsdp_config": fsdp}
    finished = accelerate_launch(config, "-m", "finetune", *flags(settings | {"batch_size_training": 2}))
    applied = json.loads(Path("out/run.json").read_text())["settings"]["fsdp_config"]
    assert (applied["sharding_strategy"], applied["fsdp_cpu_offload"]) == ("SHARD_GRAD_OP", True)
    assert finished.stdout.count("eval loss") == 1
    assert_same_as_one_process(settings, "out")


def torchrun(options, settings):
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "finetune", *flags(settings)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_torchrun_on_two_nodes(settings):
    options = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    sharded = settings | {"enable_fsdp": True, "batch_size_training": 2}
    nodes = [torchrun([*options, f"--node_rank={node}"], sharded) for node in (0, 1)]
    logs = [node.communicate(timeout=300)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], logs
    assert "FSDP over 2 processes" in logs[0] and "step" not in logs[1]
    assert_same_as_one_process(settings, "out")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.long
def test_torchrun_recovers_from_a_killed_worker_by_itself(settings):
    settings |= {"enable_fsdp": True, "batch_size_training": 2, "num_epochs": 8, "resume_from_checkpoint": "auto"}
    Job(2, train_each, settings | {"output_dir": "unbroken"}).results()
    options = ["--nproc_per_node=2", "--max-restarts=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    launcher = torchrun(options, settings)
    while launcher.poll() is None and not Path("out/checkpoint-3").exists():
        time.sleep(0.01)
    workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    log = launcher.communicate(timeout=300)[1]
    assert launcher.returncode == 0 and "Resuming from" in log, log
    assert (record_of("out"), weights_file("out")) == (record_of("unbroken"), weights_file("unbroken"))


NOTEBOOK = """
import json, sys
from accelerate import notebook_launcher
import finetune

settings = json.loads(sys.argv[1])
finetune.main(**settings | {"output_dir": "earlier cell", "max_train_step": 1})  # starts the threads that a fork loses
notebook_launcher(lambda: finetune.main(**settings) and None, num_processes=2, use_port=sys.argv[2])
"""


@pytest.mark.long
def test_notebook_launcher_after_work_in_the_parent(settings):
    finished = python("-c", NOTEBOOK, json.dumps(settings | {"batch_size_training": 2}), free_port())
    assert finished.returncode == 0 and "DDP on 2 processes" in finished.stderr, finished.stderr
    assert_same_as_one_process(settings, "out")
