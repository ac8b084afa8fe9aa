"""A long row, through each layer in tiles."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import finetune
from finetune.errors import InputError
from finetune.forward import flat
from tests.adapters.methods import NF4
from tests.families.support import SPLITTING_TOKENS, exhaustive_but, save_dequantised
from tests.support.first_step import assert_first_step_matches
from tests.support.flash import flash_on_cpu
from tests.support.oracle import Oracle, assert_tensors_match
from tests.support.runs import LORA, METHODS, metrics, randomise_adapter, record_gradients
from tests.support.tiny import write_jsonl

TILES = {"sequence_tiling": True, "micro_batch_tokens": 70, "run_validation": False, "save_model": False}


@pytest.mark.parametrize("family", exhaustive_but(["qwen2", "gemma2", "phi3", "gpt_oss"], SPLITTING_TOKENS))
@pytest.mark.parametrize("method", METHODS)
def test_loss_and_gradients_are_the_oracles(settings, tiny_model, family, method, capsys):
    assert_first_step_matches(settings | TILES | METHODS[method] | {"model_name": tiny_model(family)})
    said = capsys.readouterr().err
    assert "through each layer in tiles" in said and "which is slower" not in said


@pytest.mark.parametrize(
    "changes",
    [
        {"disable_optimizations": ["fused_layers"]},
        {"offload_activations": True, "offload_embeddings": True} | LORA,
        {"freeze_layers": True},
        {"enable_fsdp": True},
        {"use_peft": True, "lora_config": {"lora_dropout": 0.0, "target_modules": ["up_proj"]}},
    ],
    ids=["unfused", "offloaded", "frozen", "fsdp", "no gradient for the first keys"],
)
def test_with_other_settings(settings, changes):
    tiled = first_gradients(settings | TILES | changes)
    whole = first_gradients(settings | TILES | changes | {"sequence_tiling": False, "output_dir": "whole"})
    assert_tensors_match(tiled, whole, relative=True)


def first_gradients(settings):
    run = finetune.prepare(**settings | {"max_train_step": 1})
    torch.manual_seed(0)
    randomise_adapter(run.model)
    for name, weight in run.model.named_parameters():
        if "adaption_gate" in name:
            weight.data.fill_(0.5)
    gradients = record_gradients(run)
    run.train()
    return {name: getattr(each, "to_local", each.detach)() for name, each in gradients[0].items()}


def test_with_llama_adapter(settings):
    settings |= TILES | {"use_peft": True, "peft_method": "llama_adapter", "adapter_layers": 2}
    whole = first_gradients(settings | {"sequence_tiling": False, "output_dir": "whole"})
    assert_tensors_match(first_gradients(settings), whole, relative=True)


def test_on_the_flash_kernels(settings, tiny_model, monkeypatch):
    monkeypatch.setattr(flat, "has_flash", lambda *_: True)
    with flash_on_cpu():
        assert_first_step_matches(settings | TILES | {"model_name": tiny_model("qwen2")})


def test_with_qlora(settings):
    settings |= TILES | LORA | NF4 | {"max_train_step": 1}
    run = finetune.prepare(**settings)
    randomise_adapter(run.model)
    oracle, gradients = Oracle(settings | {"model_name": save_dequantised(settings)}, run), record_gradients(run)
    run.train()
    assert metrics("out")[0]["loss"] == pytest.approx(oracle.backward(0)["loss"], abs=1e-4)
    assert_tensors_match(gradients[0], oracle.gradients(), relative=True)


@pytest.mark.parametrize("unfused", [None, ["fused_layers"]], ids=["fused", "unfused"])
def test_the_gradient_is_that_of_the_loss_with_its_own_dropout(settings, tiny_model, unfused):
    """No oracle draws these masks, but the same seed does. So the loss has to change as the gradient says."""
    settings |= TILES | {"model_name": tiny_model("attention_dropout"), "disable_optimizations": unfused}
    settings |= {"use_peft": True, "lora_dropout": 0.3, "target_modules": "all-linear", "max_train_step": 1}

    def step(name, shifts):
        run = finetune.prepare(**settings | {"output_dir": name})
        torch.manual_seed(0)
        randomise_adapter(run.model)
        for weight, shift in shifts.items():
            run.model.get_parameter(weight).data += shift
        gradients = record_gradients(run)
        run.train()
        return metrics(name)[0], gradients[0]

    (line, gradients), size = step("middle", {}), 1e-3
    up, down = (
        step(str(sign), {name: sign * size * each / line["grad_norm"] for name, each in gradients.items()})[0]["loss"]
        for sign in (1, -1)
    )
    assert (up - down) / (2 * size) == pytest.approx(line["grad_norm"], rel=0.01)


class LongTensors(TorchDispatchMode):
    """The widest row of any tensor that is made for all tokens."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.widest = tokens, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-2] == self.tokens:
            self.widest = max(self.widest, result.shape[-1])
        return result


def test_nothing_wider_than_the_hidden_states_is_made_for_the_whole_row(settings, monkeypatch):
    monkeypatch.setattr("finetune.forward.head._LOGITS_PER_CHUNK", 512 * 50)
    settings |= TILES | {"dataset": write_jsonl("row.jsonl", [{"input_ids": list(range(5, 306))}]), "num_epochs": 1}
    settings |= {"use_peft": True, "target_modules": "all-linear"}
    widest = {}
    for tiling in (True, False):
        run = finetune.prepare(**settings | {"sequence_tiling": tiling, "output_dir": str(tiling)})
        with LongTensors(300) as seen:
            run.train()
        widest[tiling] = seen.widest
    assert widest == {True: run.model.config.hidden_size, False: run.model.config.intermediate_size}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", {}, r"--sequence_tiling splits the rows of these architectures: llama.* is a lfm2 model"),
        ("llama3", {"activation_checkpointing": False}, "recomputes every layer"),
        ("llama3", {"fast_path": False}, "a part of the fast path"),
    ],
)
def test_refusals(settings, tiny_model, family, changes, reason):
    with pytest.raises(InputError, match=reason):
        finetune.prepare(**settings | TILES | changes | {"model_name": tiny_model(family)})
