import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import finetune
from finetune.cli import run_command
from finetune.memory import capacity, estimate, fitting
from finetune.memory.workload import Load, Workload
from finetune.objectives.base import divide_step
from tests.support.first_step import assert_first_step_matches
from tests.support.kept import kept_bytes
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.runs import LORA, flags, metrics

GIB = 2**30
PARAMETERS = 8_030_261_248  # Meta's published count for Llama 3.1 8B


KINDS = {
    "full": {},
    "mixed": {"mixed_precision": "bf16"},
    "lora": LORA,
    "dropout": {"use_peft": True, "mixed_precision": "bf16"},
    "qlora": LORA | {"quantization": "4bit"},
    "dora": {"use_peft": True, "use_dora": True, "target_modules": "all-linear"},
    "unfused_dropout": {"use_peft": True, "disable_optimizations": "fused_layers"},
    "unfused": LORA | {"disable_optimizations": "fused_layers"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_parts_are_what_a_real_step_holds(settings, brief_files, tiny_model, kind, plan, monkeypatch):
    settings |= {
        "model_name": tiny_model("awkward_tied"),
        "batch_size_training": 11,
        "micro_batch_tokens": 4000,
    } | KINDS[kind]
    settings |= brief_files
    foretold, formula = [], estimate.Estimator.kept_by_layer
    monkeypatch.setattr(estimate.Estimator, "kept_by_layer", lambda *given: foretold.append(formula(*given)) or 0)
    parts = plan(settings)["memory"]["parts"]
    run = finetune.prepare(**settings | {"max_train_step": 1, "run_validation": False})
    step, layer = run._loop.step, run.model.get_decoder().layers[1]
    stock_forward, kept = layer.forward, []

    def measured(*arguments, **keywords):
        kept.append(kept_bytes(lambda: stock_forward(*arguments, **keywords), run.model.parameters()))
        return stock_forward(*arguments, **keywords)

    layer.forward = measured
    run.model.train()
    with step.forward.active():
        divided = divide_step(run.train_dataloader.share([0]), step.objective, step.forward, 1, step.world)
        step.forward.log_probs(*divided.micro_batches)
    assert foretold[0] == pytest.approx(kept[0], rel=0.05)

    run.train()
    moments = [state[name] for state in run.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    for name, tensors in {
        "weights": run.model.parameters(),
        "gradients": trained(run.model).values(),
        "optimizer": moments,
    }.items():
        assert parts[name] == sum(tensor.nbytes for tensor in tensors), name


def test_a_step_of_several_passes_is_not_hidden_by_a_larger_one_of_one_pass(monkeypatch):
    steps = [[Load(2040, 2040, 2036, 10**6, 1010, 1)], [Load(2000, 2000, 1998, 10**6, 1000, 2)] * 2]
    steps.append([Load(1030, 1030, 1029, 0, 1030, 4)] * 4)
    monkeypatch.setattr(Workload, "_cut", lambda *_: steps)
    assert set(Workload(None, None, 1, 1).loads(2048, 0)) == {step[0] for step in steps}


def test_a_large_model_on_other_machines_needs_only_its_config(large, plan):
    planned = plan(large, "--enable_fsdp", "--world_size", "8")
    memory = planned["memory"]
    assert (memory["device"], memory["available_bytes"], memory["fits"]) == ("cuda", 80e9, True)
    assert [memory["parts"][name] for name in ("weights", "gradients", "optimizer")] == [
        PARAMETERS * size / 8 for size in (4, 4, 8)
    ]
    assert planned["peak_memory_bytes"] == sum(memory["parts"].values())
    split = plan(large, "--tensor_parallel", "2", "--pipeline_parallel", "4")["memory"]["parts"]
    assert split["weights"] == pytest.approx(4 * (PARAMETERS + 2 * 128256 * 4096) / 8, rel=1e-4), (
        "an end is not shared out"
    )


@pytest.mark.parametrize(
    ("memory", "processes", "cheapest"),
    [
        ("80GB", 8, "--enable_fsdp true"),
        ("24GB", 1, "--use_peft true"),
        ("12GB", 1, "--use_peft true --quantization 4bit"),
    ],
)
def test_it_names_the_cheapest_settings_that_fit(large, plan, memory, processes, cheapest):
    large |= {"device_memory": memory, "world_size": processes}
    found = plan(large)["memory"]
    assert not found["fits"] and found["would_fit"][0]["flags"] == cheapest
    for way in found["would_fit"][: 1 + (memory == "24GB")]:
        changed = plan(large | {"world_size": way["world_size"]}, *shlex.split(way["flags"]))
        assert changed["memory"]["fits"] and changed["peak_memory_bytes"] == pytest.approx(
            way["peak_memory_bytes"], rel=0.1
        )


@pytest.mark.parametrize(
    "flags",
    [
        {"use_fp16": True},
        {"use_peft": True, "quantization": "8bit"},
        {"use_peft": True, "peft_method": "llama_adapter"},
    ],
    ids=str,
)
def test_it_advises_nothing_that_training_refuses(large, plan, flags):
    large |= flags | {"device_memory": "13GB" if flags.get("use_peft") else "60GB"}
    large |= {"device_memory": "9GB"} if "quantization" in flags else {}
    memory = plan(large)["memory"]
    assert not memory["fits"]
    for way in memory["would_fit"]:
        assert plan(large | {"world_size": way["world_size"]}, *shlex.split(way["flags"]))["memory"]["fits"]


@pytest.mark.parametrize("model_type", ["gpt2", "phi3", "gemma2", "gemma3n_text"])
def test_other_architectures_get_an_estimate(large, plan, model_type):
    config = AutoConfig.for_model(model_type)
    config.save_pretrained("large")
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    planned = plan(large | {"device_memory": "1.2GB"})
    parts = planned["memory"]["parts"]
    assert [parts[name] for name in ("weights", "gradients", "optimizer")] == [parameters * size for size in (4, 4, 8)]
    assert not planned["memory"]["fits"] and parts["head"] >= 4 * config.vocab_size * config.hidden_size


def test_less_memory_takes_smaller_micro_batches_and_then_recomputes_layers(settings, plan, monkeypatch):
    monkeypatch.setitem(estimate._RUNTIME, "cpu", 10**6)
    choices, planned = [], plan(settings)
    while planned["memory"]["fits"]:
        choices.append((-planned["execution"]["micro_batch_tokens"], planned["execution"]["checkpointed_layers"]))
        limit, planned = (
            planned["memory"]["available_bytes"],
            plan(settings | {"device_memory": int(planned["peak_memory_bytes"] / 0.901)}),
        )
    assert choices == sorted(choices) and (choices[0], choices[-1]) == ((-2048, 0), (-64, 2))
    assert_first_step_matches(settings | {"device_memory": limit})
    stored = json.loads(Path("out/run.json").read_text())["execution"]
    assert (stored["micro_batch_tokens"], stored["checkpointed_layers"]) == (64, 2)


def test_only_the_chosen_layers_are_recomputed(settings, tiny_model, plan, monkeypatch):
    monkeypatch.setattr(
        estimate.Estimator, "peak", lambda _, execution, __: {"all": GIB * (execution.checkpointed_part < 0.5)}
    )
    run = finetune.prepare(**settings | {"model_name": tiny_model("awkward_tied"), "device_memory": "1GB"})
    assert [layer.gradient_checkpointing for layer in run.model.model.layers] == [True, True, False]


def test_training_warns_before_it_loads_a_model_that_cannot_fit(large, capsys):
    Path("large/model.safetensors").write_bytes(b"")
    assert run_command(flags(large | {"device_memory": "24GiB", "device": "cpu"})) == 2
    said = capsys.readouterr().err
    assert said.index("The job is unlikely to fit") < said.index("It would fit with: --use_peft") < said.index("error:")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}),
        ("0::/seen/from/outside", {"memory.max": 2 * GIB}),
        (
            "5:cpu:/x\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 2 * GIB, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
)
def test_a_containers_limit_is_shared_by_its_processes(own, files, monkeypatch):
    for name, content in {"own": own, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "_OWN_GROUPS", Path("own"))
    monkeypatch.setattr(capacity, "_GROUPS", Path())
    assert capacity.capacity(torch.device("cpu"), 2) == GIB


@pytest.mark.parametrize("value", ["80", "plenty"])
def test_a_size_needs_its_unit(settings, value, capsys):
    assert run_command(["plan", *flags(settings), "--device_memory", value]) == 2
    assert "--device_memory cannot be" in capsys.readouterr().err


@pytest.mark.parametrize("layout", [{}, {"enable_fsdp": True}], ids=["plain", "fsdp"])
def test_a_step_that_runs_out_of_memory_starts_over_and_gives_the_same_update(settings, layout, capsys):
    settings |= {"micro_batch_tokens": 800, "run_validation": False}
    oracle, run = Oracle(settings, finetune.prepare(**settings)), finetune.prepare(**settings | layout)
    passes, longest = [], run.train_dataloader.dataset.lengths.max()

    def fail_late(gradient):
        """In the backward pass of the second micro-batch, when gradients have already been summed."""
        passes.append(gradient.shape[1])
        if len(passes) > 1 and passes[-1] > longest:
            torch.empty(2**60, dtype=torch.uint8)

    run.model.model.layers[0].register_forward_hook(lambda _, __, output: output.register_hook(fail_late) and None)
    run.train()
    assert "Step 1 ran out of memory. It starts over" in capsys.readouterr().err
    assert_steps_match(metrics("out"), oracle.train())
    assert_tensors_match(dict(finetune.full_parameters(run.model)), trained(oracle.model))


def test_after_running_out_of_memory_short_micro_batches_are_recomputed_too(settings, monkeypatch, capsys):
    sparing = {"checkpointed_part": 1.0, "token_limits": (10**6,)}
    monkeypatch.setattr(fitting.Planner, "_using_the_room", lambda _, execution: replace(execution, **sparing))
    settings |= {"batch_size_training": 1, "max_train_step": 1, "run_validation": False}
    run, calls = finetune.prepare(**settings), []

    def fail_at_first(*_):
        calls.append(1)
        torch.empty(2**60 if len(calls) == 1 else 0, dtype=torch.uint8)

    run.model.model.layers[0].self_attn.register_forward_pre_hook(fail_at_first)
    run.train()
    assert "goes on with more recomputation" in capsys.readouterr().err
    assert len(calls) == 3, "the pass that failed, the next one, and its recomputation"
