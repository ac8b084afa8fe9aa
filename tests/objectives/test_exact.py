"""Each objective beside its plain loop, in every way that a step can be run."""

import math

import pytest
import torch

import finetune
from finetune.memory import fitting
from finetune.weights.gather import Gatherer, default_world
from tests.objectives.oracles import OBJECTIVES, assert_has, assert_two_steps_match, oracle_for, with_objective
from tests.support.oracle import assert_steps_match, assert_tensors_match, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, METHODS, metrics, record_of, saved_weights, stop_at, weights_file

PACKED = {"batching_strategy": "packing", "batch_size_training": 1, "context_length": 400}


@pytest.fixture
def settings_of(settings, brief_files, tiny_model):
    return lambda objective: with_objective(settings | brief_files, objective, tiny_model("qwen3"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_loss_gradients_and_evaluation_in_small_micro_batches(settings_of, objective, method, monkeypatch):
    monkeypatch.setattr("finetune.forward.head._LOGITS_PER_CHUNK", 512 * 7)
    oracle = assert_two_steps_match(settings_of(objective) | METHODS[method] | {"micro_batch_tokens": 200})
    wanted = oracle.evaluation() if objective != "distill" else {"eval_loss": oracle.eval_loss()}
    assert_has(metrics("out", "eval_loss")[-1], wanted)


WAYS = {
    "packed": PACKED,
    "stock": {"fast_path": False},
    "unshared": {"share_prefixes": False, "activation_checkpointing": True},
    "buckets": {},
    "tiles": {"sequence_tiling": True, "micro_batch_tokens": 30},
    "host_head": LORA | {"offload_embeddings": True},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("objective", ["dpo", "kto", "distill"])
def test_execution_does_not_change_the_gradients(settings_of, objective, way, monkeypatch):
    if way == "buckets":
        usual = fitting.usual_execution
        monkeypatch.setattr(fitting, "usual_execution", lambda settings, _: usual(settings, torch.device("mps")))
    assert_two_steps_match(settings_of(objective) | WAYS[way])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "lfm2"])
def test_other_families(settings_of, tiny_model, family):
    assert_two_steps_match(settings_of("dpo") | {"model_name": tiny_model(family), "beta": 0.3})


def test_ktos_baseline_is_that_of_the_mismatched_rows(settings_of, tiny_model):
    """A reference that is sure of other tokens makes it positive from the start."""
    oracle = assert_two_steps_match(settings_of("kto") | {"reference_model": tiny_model("overconfident"), "beta": 0.01})
    assert min(oracle.baselines) > 1


def test_a_pairs_prompt_goes_through_the_model_once(settings_of):
    run, embedded = (
        finetune.prepare(**settings_of("dpo") | {"num_epochs": 1, "run_validation": False, "save_model": False}),
        [],
    )
    run.model.model.embed_tokens.register_forward_pre_hook(lambda _, given: embedded.append(given[0].numel()))
    run.train()
    tokens, targets = (sum(line[key] for line in metrics("out")) for key in ("tokens", "target_tokens"))
    assert sum(embedded) <= (tokens - targets) // 2 + targets


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_dpo_starts_at_ln_2_whatever_would_drop_out(settings_of, tiny_model, precision, capsys):
    settings = settings_of("dpo") | {"model_name": tiny_model("attention_dropout"), "max_train_step": 1}
    settings |= {"use_peft": True, "lora_dropout": 0.5, "mixed_precision": precision, "activation_checkpointing": True}
    run, calls = finetune.prepare(**settings), []
    run.model.get_decoder().layers[0].self_attn.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    run.train()
    assert [metrics("out", key)[0][key] for key in ("loss", "eval_loss")] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert sum(calls) == 2, "the layer is still recomputed"
    assert "lora_dropout has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["dpo", "kto", "distill"])
def test_a_stopped_run_resumes_to_the_same_bits_without_its_cache(settings_of, objective):
    settings = settings_of(objective) | LORA | {"save_steps": 1}
    finetune.main(**settings | {"output_dir": "whole", "cache_dir": "first"})
    stop_at(settings | {"cache_dir": "first"}, 2)
    finetune.main(**settings | {"resume_from_checkpoint": "auto", "cache_dir": "second"})
    assert record_of("out") == record_of("whole") and weights_file("out") == weights_file("whole")


def gradients_of(*runs):
    first = []
    for settings in runs:
        run = finetune.prepare(**settings)
        steps = []

        def record(*_, run=run, steps=steps):
            plan = Gatherer({name: each.grad for name, each in trained(run.model).items()}, default_world()).plan
            steps.append({name: lazy.make().numpy() for name, lazy in plan.items()})

        run.optimizer.register_step_pre_hook(record)
        run.train()
        first.append(steps[0])
    return first


LAYOUTS = {
    "fsdp3": (3, {"enable_fsdp": True, "batch_size_training": 2, "micro_batch_tokens": 200}),
    "tp2": (2, {"tensor_parallel": 2}),
    "pp2": (2, {"pipeline_parallel": 2}),
    "ddp2": (2, {"batch_size_training": 3}),
    "cp2": (2, {"context_parallel": 2}),
    "cp3-fsdp-tiles": (
        3,
        {"context_parallel": 3, "enable_fsdp": True, "sequence_tiling": True, "micro_batch_tokens": 25},
    ),
    "pp2-stock": (2, {"pipeline_parallel": 2, "fast_path": False}),
}


@pytest.mark.parametrize("layout", [pytest.param(name, marks=[pytest.mark.long] * (name != "pp2")) for name in LAYOUTS])
def test_on_several_processes(settings_of, layout, tmp_path):
    """Steps of 6 rows and of 5, and 3 rows to evaluate, so that some ranks run short."""
    ranks, options = LAYOUTS[layout]
    alone = [settings_of(each) | {"batch_size_training": 6, "num_epochs": 1, "lr": 1e-4} for each in OBJECTIVES]
    runs = [
        own | options | {"output_dir": str(tmp_path / own["objective"]), "cache_dir": str(tmp_path)} for own in alone
    ]
    for settings, own, found in zip(alone, runs, Job(ranks, gradients_of, *runs).results()[0], strict=True):
        oracle = oracle_for(settings, finetune.prepare(**settings))
        oracle.backward(0)
        assert_tensors_match({name: torch.from_numpy(found[name]) for name in found}, oracle.gradients(), relative=True)
        assert_steps_match(metrics(own["output_dir"]), oracle.train())
        assert_tensors_match(saved_weights(own), trained(oracle.model))
        assert_has(metrics(own["output_dir"], "eval_loss")[-1], {"eval_loss": oracle.eval_loss()})


def test_a_run_resumes_on_another_number_of_processes(settings_of, tmp_path):
    runs = [settings_of(each) | {"num_epochs": 1, "lr": 1e-4, "save_steps": 1} for each in ("dpo", "kto")]
    for settings in runs:
        finetune.main(**settings | {"output_dir": settings["objective"]})
    moved = [
        own
        | {
            "enable_fsdp": True,
            "cache_dir": str(tmp_path / "other"),
            "output_dir": str(tmp_path / f"{own['objective']}2"),
        }
        | {"resume_from_checkpoint": str(tmp_path / own["objective"] / "checkpoint-1")}
        for own in runs
    ]
    Job(2, gradients_of, *moved).results()
    for name in ("dpo", "kto"):
        assert [line["loss"] for line in metrics(f"{name}2")] == pytest.approx(
            [line["loss"] for line in metrics(name)], abs=1e-4
        )
