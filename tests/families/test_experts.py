"""Mixtures of experts: their stored forms, adapters, quantisation, load and balancing loss."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import finetune
from finetune.errors import InputError
from finetune.model import meta_loading
from finetune.model.experts import reach_unused_experts
from finetune.weights import quantised
from tests.adapters.methods import NF4
from tests.families.support import (
    PACKED,
    WITH_EXPERTS,
    assert_same_logits,
    exhaustive_but,
    export,
    on_two_ranks,
    save_dequantised,
)
from tests.support.first_step import assert_first_step_matches
from tests.support.oracle import Oracle, assert_tensors_match, plain_model, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, randomise_adapter, record_gradients
from tests.support.tiny import write_jsonl

WEIGHT = 0.5
ONE_STEP = PACKED | {"max_train_step": 1}


def balanced_step(oracle):
    """The first step's figures, and its gradients with transformers' own loss over all of its tokens at once."""
    routers = [each for name, each in oracle.model.named_modules() if name.endswith((".gate", ".router"))]
    scores, spans = [[] for _ in routers], [span for row in oracle.schedule.step(0) for span in row]
    for router, own in zip(routers, scores, strict=True):  # a sample's last token predicts nothing
        router.register_forward_hook(lambda _, __, output, own=own: own.append(output[0][:-1]))
    losses, counts = zip(*(oracle._loss(oracle.samples[index], *span) for index, *span in spans), strict=True)
    logits = [torch.cat(own).log() if "gemma" in oracle.model.config.model_type else torch.cat(own) for own in scores]
    loss, balance = sum(losses) / sum(counts), load_balancing_loss_func(tuple(logits), 6, 2)
    (loss + WEIGHT * balance).backward()
    chosen = torch.stack([each.topk(2).indices.flatten().bincount(minlength=6) for each in logits]).float()
    load = {"busiest_expert": (chosen.amax(1) / chosen.mean(1)).max(), "unused_experts": (chosen == 0).float().mean()}
    return {name: value.item() for name, value in {"loss": loss, "router_loss": balance, **load}.items()}


def assert_balanced(folder, gradients, oracle, figures):
    assert {name: metrics(folder)[0][name] for name in figures} == pytest.approx(figures, abs=1e-4)
    assert_tensors_match({name: gradients[name] for name in oracle.gradients()}, oracle.gradients(), relative=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"micro_batch_tokens": 400}) for family in WITH_EXPERTS),
        ("qwen3_moe", {}),
        ("qwen3_moe", LORA | {"micro_batch_tokens": 400, "activation_checkpointing": True}),
        ("gpt_oss", LORA | {"activation_checkpointing": True}),
        ("mixtral", {"fast_path": False}),
    ],
    ids=str,
)
def test_the_balancing_loss_is_that_of_the_whole_step(settings, tiny_model, family, options):
    settings |= ONE_STEP | options | {"model_name": tiny_model(family), "router_loss_weight": WEIGHT}
    run = finetune.prepare(**settings)
    randomise_adapter(run.model)
    oracle, gradients = Oracle(settings, run), record_gradients(run)
    run.train()
    assert_balanced("out", gradients[0], oracle, balanced_step(oracle))


def test_the_balancing_loss_does_not_depend_on_the_layout(settings, tiny_model, tmp_path):
    settings |= ONE_STEP | {"model_name": tiny_model("qwen3_moe"), "router_loss_weight": WEIGHT}
    oracle, halves = Oracle(settings, finetune.prepare(**settings)), {"batch_size_training": 1}
    layouts = [halves, halves | {"enable_fsdp": True, "micro_batch_tokens": 300}, {"pipeline_parallel": 2}]
    tiles = {"sequence_tiling": True, "micro_batch_tokens": 90}
    layouts += [{"context_parallel": 2}, {"context_parallel": 2} | tiles, {"pipeline_parallel": 2} | tiles]
    runs = [(settings | layout | {"output_dir": str(tmp_path / str(at))}, {}) for at, layout in enumerate(layouts)]
    figures = balanced_step(oracle)
    for (own, _), gradients in zip(runs, on_two_ranks(runs)[0], strict=True):
        assert_balanced(own["output_dir"], gradients, oracle, figures)


def test_the_loss_scale_of_fp16_reaches_the_balancing_loss(settings, brief_files, tiny_model):
    settings |= brief_files | ONE_STEP | {"model_name": tiny_model("mixtral"), "router_loss_weight": 20.0}
    for precision in ("no", "fp16"):
        run = finetune.prepare(**settings | {"mixed_precision": precision, "output_dir": precision})
        run._loop.step.update.loss_scale._scale.fill_(64)
        run.train()
    assert metrics("fp16")[0]["grad_norm"] == pytest.approx(metrics("no")[0]["grad_norm"], rel=0.05)


def test_the_load_is_logged_without_the_loss_and_only_for_experts(settings, tiny_model, capsys):
    finetune.main(**settings | ONE_STEP | {"model_name": tiny_model("mixtral")})
    [line] = metrics("out")
    assert line["busiest_expert"] > 1 and "router_loss" not in line and "busiest expert" in capsys.readouterr().err
    finetune.main(**settings | ONE_STEP | {"output_dir": "dense"})
    assert not any("expert" in key for key in metrics("dense")[0])
    with pytest.raises(InputError, match=r"--router_loss_weight balances a mixture of experts, and .* has no"):
        finetune.prepare(**settings | {"router_loss_weight": 0.01, "output_dir": "refused"})


def test_experts_that_a_rank_never_uses_stall_nothing(settings, tiny_model, tmp_path):
    """One token goes through the model on one rank, and none on the other."""
    settings |= {"dataset": write_jsonl("one.jsonl", [{"input_ids": [5, 6]}]), "run_validation": False}
    settings |= {"model_name": tiny_model("mixtral"), "num_epochs": 2, "save_model": False}
    runs = [(settings | {"enable_fsdp": on, "output_dir": str(tmp_path / str(on))}, {}) for on in (False, True)]
    copied, _, sharded, _ = on_two_ranks(runs)[0]
    model = plain_model(settings["model_name"])
    model(torch.tensor([[5]]), labels=torch.tensor([[5]]), shift_labels=torch.tensor([[6]])).loss.backward()
    for gradients in (copied, sharded):
        assert_tensors_match(gradients, {name: weight.grad for name, weight in model.named_parameters()})
    assert metrics(tmp_path / "True")[0]["unused_experts"] == pytest.approx(4 / 6)


def test_a_listed_expert_without_a_token_still_has_a_gradient():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

        def forward(self, hidden):
            return self.experts[0](hidden), None

    block, hidden = Block(), torch.ones(1, 2)
    reach_unused_experts(block)
    assert torch.equal(block(hidden)[0], block.experts[0](hidden))
    block(hidden)[0].sum().backward()
    assert block.experts[0].weight.grad.all() and not block.experts[1].weight.grad.any()


def test_each_rank_reads_only_its_own_experts(settings, tiny_model):
    settings |= ONE_STEP | {"model_name": tiny_model("mixtral"), "enable_fsdp": True}
    assert Job(2, experts_read, settings).results() == [{"0", "1", "2"}, {"3", "4", "5"}]


def experts_read(settings):
    names, whole = [], meta_loading.whole_tensor
    meta_loading.whole_tensor = lambda source, name, dtype: names.append(name) or whole(source, name, dtype)
    finetune.prepare(**settings)
    return {name.split(".")[5] for name in names}


def test_a_fused_checkpoint_loads_too_and_a_missing_expert_is_refused(settings, tiny_model):
    folder = Path(shutil.copytree(tiny_model("qwen3_moe"), "model"))
    by_expert, right = load_file(folder / "model.safetensors"), plain_model(tiny_model("qwen3_moe"))
    settings |= ONE_STEP | {"model_name": "model", "enable_fsdp": True}
    save_file(right.state_dict(), folder / "model.safetensors")
    assert_tensors_match(dict(finetune.full_parameters(finetune.prepare(**settings).model)), right.state_dict(), 0)
    del by_expert["model.layers.1.mlp.experts.4.up_proj.weight"]
    save_file(by_expert, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lack 1 of its weights, such as model\.layers\.1\.mlp\.experts\.gate_up"):
        finetune.prepare(**settings)


def test_mxfp4_experts_are_unpacked_for_training_and_export(settings, tiny_model):
    packed, dense = (Path(shutil.copytree(tiny_model("gpt_oss"), name)) for name in ("packed", "dense"))
    stored, plain = (load_file(packed / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]).float()
    for folder, tensors in ((packed, stored), (dense, plain)):
        save_file(tensors, folder / "model.safetensors")
    config = json.loads((packed / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))

    run = finetune.prepare(**settings | ONE_STEP | LORA | {"model_name": "packed", "save_model": True})
    assert_same_logits(run.model, plain_model("dense"))
    run.train()
    assert_same_logits(plain_model(export("out")), run.model)
    assert "quantization_config" not in Path("exported/config.json").read_text()


@pytest.mark.parametrize("quantization", [NF4, {"quantization": "8bit"}], ids=["nf4", "int8"])
@pytest.mark.parametrize("family", exhaustive_but(["gpt_oss"], WITH_EXPERTS))
def test_qlora_holds_the_experts_in_few_bits(settings, tiny_model, family, quantization):
    settings |= ONE_STEP | LORA | quantization | {"model_name": tiny_model(family)}
    run = finetune.prepare(**settings)
    randomise_adapter(run.model)
    oracle, gradients = Oracle(settings | {"model_name": save_dequantised(settings)}, run), record_gradients(run)
    assert not [name for name, weight in run.model.named_parameters() if weight.ndim == 3]
    run.train()
    oracle.backward(0)
    assert_tensors_match(gradients[0], oracle.gradients(), relative=True)
    with pytest.raises(InputError, match="cannot be merged into quantised"):
        run.model.merge_adapter()


def test_a_stack_too_large_for_one_call_is_unpacked_in_pieces(monkeypatch):
    packing = quantised.Packing("nf4", True, torch.Size([3, 10, 64]), torch.float32)
    packed = packing.pack(torch.randn(packing.shape))
    whole = packing.unpack(packed)
    monkeypatch.setattr(quantised, "_LARGEST_PIECE", 512)
    assert torch.equal(packing.unpack(packed), whole)


def test_widths_that_the_grouped_product_refuses_take_the_loop(settings, tiny_model):
    assert_first_step_matches(settings | ONE_STEP | LORA | {"model_name": tiny_model("odd_experts")})


def test_the_flops_of_experts_are_those_of_the_chosen_ones(settings, tiny_model):
    settings |= ONE_STEP | {"model_name": tiny_model("mixtral"), "flop_counter": True, "flop_counter_start": 0}
    grouped = finetune.main(**settings | LORA)["flops_per_token"]
    looped = finetune.main(**settings | LORA | {"disable_optimizations": "grouped_experts", "output_dir": "looped"})
    assert grouped == looped["flops_per_token"]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_all_linear_means_what_it_does_in_plain_peft(settings, tiny_model, family):
    ours = finetune.prepare(**settings | LORA | {"model_name": tiny_model(family)}).model
    theirs = get_peft_model(plain_model(tiny_model(family)), LoraConfig(r=4, target_modules="all-linear"))
    assert {name: each.shape for name, each in trained(ours).items()} == {
        name: each.shape for name, each in trained(theirs).items()
    }


def test_a_saved_adapter_on_experts_trains_on_and_can_be_switched_off(settings, tiny_model):
    settings |= ONE_STEP | {"model_name": tiny_model("gpt_oss"), "save_model": True}
    first = finetune.prepare(**settings | LORA)
    first.train()
    second = finetune.prepare(**settings | {"use_peft": True, "from_peft_checkpoint": "out", "output_dir": "second"})
    assert_tensors_match(trained(second.model), trained(first.model), 0)
    with second.model.disable_adapter():
        assert_same_logits(second.model, plain_model(tiny_model("gpt_oss")))
