"""Recomputation, and what waits in host memory. On a CPU that saves nothing."""

import types

import pytest
import torch
from torch.nn import functional

import finetune
from finetune.errors import InputError
from finetune.forward import host_embeddings, recomputation
from finetune.forward.host_embeddings import HostHead
from tests.support.first_step import assert_first_step_matches
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, record_of, saved_weights, train_each, weights_file

BOTH = {"offload_activations": True, "offload_embeddings": True}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(host_embeddings, "BLOCK_ELEMENTS", 2**12)


@pytest.mark.parametrize("family", ["llama3", "awkward_tied"])
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])
def test_the_gradients_are_the_oracles(settings, tiny_model, family, fast, capsys):
    assert_first_step_matches(settings | LORA | BOTH | {"model_name": tiny_model(family), "fast_path": fast})
    said = capsys.readouterr().err
    assert "Host memory holds the embedding and the head, and recomputed" in said and "which is slower" not in said


def test_the_streamed_head_keeps_the_small_gradient_of_a_certain_target():
    torch.manual_seed(0)
    weight, targets = torch.randn(300, 32).bfloat16(), torch.tensor([0, 299, 130, 7])
    hidden = (weight[targets] * torch.tensor([[0.6], [0.6], [0.1], [-1]])).bfloat16().requires_grad_()
    exact = hidden.detach().double().requires_grad_()
    losses = -HostHead(weight).log_probs(hidden, targets)
    expected = functional.cross_entropy(exact @ weight.double().T, targets, reduction="none")
    assert expected.min() < 1e-3
    torch.testing.assert_close(losses.double(), expected, rtol=0.1, atol=1e-5)
    [found], [wanted] = torch.autograd.grad(losses.sum(), hidden), torch.autograd.grad(expected.sum(), exact)
    assert ((found - wanted).norm(dim=1) < 0.1 * wanted.norm(dim=1)).all()


@pytest.mark.long
def test_two_processes_train_generate_and_save_with_the_ends_on_the_host(settings, tiny_model):
    settings |= LORA | {"model_name": tiny_model("smollm"), "num_epochs": 1, "generation_samples": 1}
    job = Job(2, train_each, settings | BOTH | {"batch_size_training": 2, "max_new_tokens": 5})
    alone = finetune.prepare(**settings | {"output_dir": "alone", "max_new_tokens": 5})
    oracle = Oracle(settings, alone)
    assert job.results()[0][0]["answers"] == alone.train()["answers"]
    assert_steps_match(metrics("out"), oracle.train())
    assert_tensors_match(saved_weights(settings), trained(oracle.model))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"offload_embeddings": True}, "are frozen"),
        (LORA | {"offload_embeddings": True, "add_tokens": "[A]"}, "no token rows"),
        (LORA | {"offload_embeddings": True, "enable_fsdp": True}, "fsdp_cpu_offload"),
        ({"offload_activations": True, "activation_checkpointing": False}, "leaves none"),
    ],
)
def test_what_cannot_be_offloaded_is_refused(settings, changes, reason):
    with pytest.raises(InputError, match=reason):
        finetune.prepare(**settings | changes)


@pytest.mark.parametrize("unfused", [[], ["fused_layers"]], ids=["fused", "unfused"])
def test_recomputation_draws_the_same_dropout(settings, tiny_model, unfused):
    settings |= {"model_name": tiny_model("attention_dropout"), "use_peft": True, "lora_dropout": 0.3}
    settings |= {"max_train_step": 2, "run_validation": False, "micro_batch_tokens": 600}
    settings |= {"disable_optimizations": unfused or None}
    finetune.main(**settings | {"output_dir": "kept"})
    finetune.main(**settings | {"offload_activations": True})
    assert (record_of("out"), weights_file("out")) == (record_of("kept"), weights_file("kept"))


def test_the_generator_of_any_device_is_put_back(monkeypatch):
    """As MPS, the meta device has no generator that torch's own `checkpoint` would restore."""
    generator, draws = torch.Generator().manual_seed(0), []
    module = types.SimpleNamespace(
        get_rng_state=lambda _: generator.get_state(), set_rng_state=lambda state, _: generator.set_state(state)
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *_: "cpu")

    def noisy(hidden):
        draws.append(float(torch.rand((), generator=generator)))
        return hidden.sin().sin()

    output = recomputation.recomputed(noisy, torch.ones(3, device="meta", requires_grad=True))
    torch.rand((), generator=generator)
    later = generator.get_state()
    output.sum().backward()
    assert draws[0] == draws[1] and torch.equal(generator.get_state(), later)
