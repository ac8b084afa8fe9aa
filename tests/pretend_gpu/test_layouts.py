"""Every layout on two pretend GPUs, with gloo in the place of NCCL."""

import pytest
import torch

import finetune
from tests.pretend_gpu.device import install
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, saved_weights
from tests.support.waits import forbid_waits_in_steps

HALVES = {"batch_size_training": 2}
FSDP = HALVES | {"enable_fsdp": True}
OFFLOAD = FSDP | {"fsdp_config": {"fsdp_cpu_offload": True}}
LONG_ROWS = {"context_parallel": 2, "sequence_tiling": True, "micro_batch_tokens": 25, "offload_activations": True}
LAYOUTS = {
    "ddp": HALVES,
    "fsdp": FSDP,
    "offload": OFFLOAD,
    "tensor": {"tensor_parallel": 2},
    "pipeline": {"pipeline_parallel": 2},
    "context": {"context_parallel": 2},
}
IN_16_BITS = {
    "fsdp_qlora": FSDP | LORA | {"quantization": "4bit", "mixed_precision": "bf16"},
    "context_tiles": LORA | LONG_ROWS | {"enable_fsdp": True, "mixed_precision": "bf16"},
    "fsdp_fp16": FSDP | {"mixed_precision": "fp16", "optimizer": "adamw_8bit"},
    "offload_fp16": OFFLOAD | LORA | {"mixed_precision": "fp16", "optimizer": "anyprecision"},
}
# The host updates offloaded weights, and torch's pipeline schedule begins with a vote.
WAITING = ("offload", "pipeline")


def train_and_resume(cases):
    install()
    results = {}
    for name, settings in cases.items():
        run = finetune.prepare(**settings | {"output_dir": name})
        results[name] = (run if name.startswith(WAITING) else forbid_waits_in_steps(run)).train()
        whole = dict(finetune.full_parameters(run.model))
        assert whole["model.embed_tokens.weight"].shape == (512, 32)
        if name in IN_16_BITS:
            again = {"resume_from_checkpoint": f"{name}/checkpoint-2", "output_dir": f"{name}-resumed"}
            finetune.main(**settings | again | {"generation_samples": 0})
    return {name: dict(result) for name, result in results.items()}


@pytest.mark.long
def test_each_layout_trains_answers_and_resumes(settings, brief_files):
    settings |= brief_files | {"num_epochs": 1, "save_steps": 2, "generation_samples": 2, "max_new_tokens": 2}
    cases = {name: settings | flags | {"device": "cuda"} for name, flags in (LAYOUTS | IN_16_BITS).items()}
    job = Job(2, train_and_resume, cases)
    run = finetune.prepare(**settings)
    oracle = Oracle(settings, run)
    lines, on_cpu = oracle.train(), run.train()
    results = job.results()[0]
    for name in LAYOUTS:
        assert_steps_match(metrics(name), lines)
        assert_tensors_match(saved_weights({"output_dir": name}), trained(oracle.model))
        assert results[name]["answers"] == on_cpu["answers"], name
    for name in IN_16_BITS:
        noise = 0.2 if "qlora" in name else 0.01
        assert metrics(name)[0]["loss"] == pytest.approx(lines[0]["loss"], abs=noise), name
        unbroken, resumed = (
            saved_weights(cases[name] | {"output_dir": folder}) for folder in (name, f"{name}-resumed")
        )
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert "Warning" not in job.stderr
