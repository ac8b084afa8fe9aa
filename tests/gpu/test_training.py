"""Training on CUDA, against the oracle on the CPU. No step after a run's first may wait for the device."""

import math

import pytest
import torch

import finetune
from tests.adapters.methods import METHODS as ADAPTERS
from tests.adapters.methods import MethodOracle
from tests.gpu.support import ROUNDING, assert_first_step_is_the_oracles, distance, long, prepared
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.runs import LORA, METHODS, metrics, randomise_adapter, record_gradients, saved_weights
from tests.vision.models import VisionOracle

pytestmark = pytest.mark.gpu

DROPOUT = LORA | {"lora_config": LORA["lora_config"] | {"lora_dropout": 0.3}}
SHARING, RECOMPUTING = {"share_prefixes": True}, {"activation_checkpointing": True}
TILES = {"sequence_tiling": True, "micro_batch_tokens": 100}
OFFLOADING = {"offload_activations": True, "offload_embeddings": True}


@pytest.mark.parametrize("method", ["full", long("lora")])
def test_a_run_in_fp32_is_the_oracles(settings, method):
    settings |= METHODS[method] | {"gradient_clipping": True, "weight_decay": 0.1}
    run = prepared(settings)
    oracle = Oracle(settings, run)
    run.train()
    assert_steps_match(metrics("out"), oracle.train())
    assert_tensors_match(saved_weights(settings), trained(oracle.model))


@pytest.mark.parametrize(
    ("family", "precision", "flags"),
    [
        ("llama3", "bf16", LORA | SHARING),
        ("qwen2", "fp16", SHARING | RECOMPUTING),
        long("llama3", "bf16", {"share_prefixes": False}),
        long("smollm", "bf16", {"pure_bf16": True}),
        long("qwen3", "fp16", LORA | {"share_prefixes": False}),
        long("smollm", "bf16", LORA | RECOMPUTING | {"offload_activations": True}),
        ("qwen2", "bf16", LORA | TILES | {"offload_activations": True}),
        long("llama3", "fp16", TILES),
        long("mistral", "no", TILES | {"offload_activations": True}),
        long("mistral", "no", SHARING),
        long("llama3", "bf16", {"enable_fsdp": True}),
    ],
    ids=str,
)
def test_gradients_are_the_oracles(settings, tiny_model, family, precision, flags):
    settings |= flags | {"model_name": tiny_model(family), "mixed_precision": precision}
    run = prepared(settings)
    randomise_adapter(run.model)
    assert_first_step_is_the_oracles(run, Oracle(settings, run), precision)


@pytest.mark.parametrize(
    ("name", "precision"),
    [("nf4", "fp16"), ("dora", "no"), *(long(name, "no") for name in ADAPTERS if name != "dora"), long("int8", "fp16")],
)
def test_each_adapters_gradients_are_the_oracles(settings, tiny_model, name, precision):
    settings = ADAPTERS[name].settings(settings, tiny_model) | {"mixed_precision": precision}
    run = prepared(settings)
    dtype = torch.float16 if precision == "fp16" else torch.float32  # in which the weights are quantised
    oracle = MethodOracle(ADAPTERS[name], settings, run, "dense", dtype)
    assert_first_step_is_the_oracles(run, oracle, precision)


@pytest.mark.long
def test_the_stock_forwards_gradients_are_the_oracles(settings, tiny_model):
    settings |= {"model_name": tiny_model("own_attention"), "mixed_precision": "fp16"}
    run = finetune.prepare(**settings)  # transformers waits, to choose a mask
    assert_first_step_is_the_oracles(run, Oracle(settings, run), "fp16")


@pytest.mark.long
@pytest.mark.parametrize("family", ["mllama", "idefics3"])
def test_a_vision_models_gradients_are_the_oracles(vision_settings, family):
    settings = vision_settings(family) | LORA | {"device": "cuda", "batch_size_training": 7}
    run = finetune.prepare(**settings | {"generation_samples": 2, "max_new_tokens": 2})
    randomise_adapter(run.model)
    assert_first_step_is_the_oracles(run, VisionOracle(settings, run), "no")


@pytest.mark.parametrize("saving", [RECOMPUTING | OFFLOADING, long(RECOMPUTING)], ids=str)
def test_saving_memory_leaves_the_gradients_with_dropout_as_they_are(settings, saving):
    def gradients(flags):
        run = prepared(settings | DROPOUT | {"mixed_precision": "auto", "output_dir": None} | flags)
        torch.manual_seed(0)
        randomise_adapter(run.model)
        steps = record_gradients(run)
        run.train()
        return steps[0]

    settings |= {"run_validation": False, "max_train_step": 2, "save_model": False}
    plain = gradients({})
    assert distance(gradients(saving), plain) < ROUNDING["bf16"]
    assert distance(gradients(LORA), plain) > 3 * ROUNDING["bf16"], "dropout is on"


@pytest.mark.parametrize(
    "flags",
    [DROPOUT | {"optimizer": "adamw_8bit"}, long({"optimizer": "anyprecision"}), long(DROPOUT)],
    ids=lambda flags: flags.get("optimizer", "AdamW"),
)
def test_fp16_skips_an_overflow_and_resumes_after_it(settings, flags, capsys):
    settings |= flags | {"mixed_precision": "fp16", "save_steps": 2, "run_validation": False}
    run = prepared(settings | {"micro_batch_tokens": 1024})
    start = {name: weight.detach().cpu().clone() for name, weight in trained(run.model).items()}
    factors = iter([1, math.inf, 1])
    list(trained(run.model).values())[-1].register_hook(lambda gradient: gradient * next(factors))
    run.train()
    assert [line["grad_norm"] is None for line in metrics("out")] == [False, True, False]
    assert "step 2 is skipped. The loss scale is now 32768" in capsys.readouterr().err
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {2}

    again = {"resume_from_checkpoint": "out/checkpoint-2", "output_dir": "resumed", "micro_batch_tokens": 1024}
    resumed = prepared(settings | again)
    resumed.train()
    moved = [
        {name: w.detach().cpu() - start[name] for name, w in trained(each.model).items()} for each in (resumed, run)
    ]
    assert distance(*moved) < ROUNDING["fp16"]  # a GPU's sums need not come out the same twice
