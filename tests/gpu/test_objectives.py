"""The other objectives on CUDA, against their plain loops on the CPU."""

import json
import math

import pytest

from finetune.cli import run_command
from tests.gpu.support import assert_first_step_is_the_oracles, distance, long, prepared
from tests.objectives.oracles import OBJECTIVES, oracle_for, with_objective
from tests.objectives.rollouts import Noting, with_rollouts
from tests.support.runs import LORA, metrics, record_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("objective", [each if each == "distill" else long(each) for each in OBJECTIVES])
def test_gradients_are_the_oracles(settings, tiny_model, objective):
    settings = with_objective(settings, objective, tiny_model("qwen3")) | {"max_train_step": 2}
    run = prepared(settings, may_wait=objective == "kto")  # for its baseline
    assert_first_step_is_the_oracles(run, oracle_for(settings, run), "no")


@pytest.mark.parametrize("flags", [{}, long({"quantization": "4bit", "offload_embeddings": True})], ids=str)
def test_dpo_in_16_bits_starts_at_ln_2_and_is_evaluated(settings, flags, capsys):
    settings = with_objective(settings, "dpo") | LORA | flags | {"max_train_step": 2, "mixed_precision": "auto"}
    results = prepared(settings).train()
    assert metrics("out")[0]["loss"] == pytest.approx(math.log(2), abs=2e-3)
    capsys.readouterr()
    assert run_command(["evaluate", "--checkpoint", "out", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(results["eval_loss"], abs=0.02)


@pytest.mark.long
def test_a_quantised_teacher_in_16_bits(settings, tiny_model):
    settings = with_objective(settings, "distill", tiny_model("qwen3")) | LORA | {"max_train_step": 2}
    settings["teacher_quantization"] = "4bit"
    prepared(settings | {"device": "cpu", "output_dir": "cpu"}, may_wait=True).train()
    prepared(settings | {"mixed_precision": "auto"}).train()
    assert metrics("out")[0]["kl"] == pytest.approx(metrics("cpu")[0]["kl"], rel=0.05)


@pytest.mark.parametrize("flags", [{}, long(LORA | {"beta": 0.1, "temperature": 0.8, "top_p": 0.9})], ids=str)
def test_grpo_samples_as_on_the_cpu_and_has_the_oracles_gradients(settings, flags):
    settings = with_objective(settings, "grpo") | flags | {"max_train_step": 1}
    prepared(with_rollouts(settings, "on_cpu") | {"device": "cpu", "output_dir": "cpu"}, may_wait=True).train()
    run = prepared(settings, may_wait=True)  # for each token
    oracle, gradients = oracle_for(settings, run), record_gradients(run)
    run.train()
    assert oracle.notes.of_step(0) == Noting("on_cpu").of_step(0)
    assert metrics("out")[0]["loss"] == pytest.approx(oracle.backward(0)["loss"], abs=1e-4)
    assert distance(gradients[0], oracle.gradients()) < 1e-4


@pytest.mark.long
def test_grpo_in_16_bits_over_quantised_weights(settings):
    settings = with_objective(settings, "grpo") | LORA | {"quantization": "4bit", "mixed_precision": "auto"}
    prepared(settings | {"max_train_step": 2, "beta": 0.1}, may_wait=True).train()
    assert metrics("out")[0]["kl"] == pytest.approx(0, abs=1e-4) and metrics("out")[0]["grad_norm"] > 0
