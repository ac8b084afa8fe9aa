"""Every family on the fast path, packed, beside the oracle."""

import json
from pathlib import Path

import pytest
import torch

import finetune
from finetune.data.micro_batches import MicroBatch, Segment
from finetune.forward import flat, self_check
from tests.families.support import EVERY_FAMILY, PACKED, exhaustive_but
from tests.support.first_step import assert_first_step_matches, first_step
from tests.support.flash import flash_on_cpu
from tests.support.oracle import assert_tensors_match, plain_model
from tests.support.runs import LORA, METHODS, record_gradients
from tests.support.tiny import write_jsonl

CPU = torch.device("cpu")


def assert_all_fast(capsys):
    assert json.loads(Path("out/run.json").read_text())["execution"]["path"] == "fast"
    assert "goes without" not in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_loss_and_gradients(settings, tiny_model, family, method, capsys):
    assert_first_step_matches(settings | METHODS[method] | PACKED | {"model_name": tiny_model(family)})
    assert_all_fast(capsys)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_packed_sample_has_its_own_logits_whatever_lies_beside_it(settings, tiny_model, family):
    forward = finetune.prepare(**settings | PACKED | {"model_name": tiny_model(family)})._loop.step.forward
    torch.manual_seed(0)
    short, edited, long, sample = (torch.randint(2, 500, (length,)) for length in (70, 70, 300, 90))

    def logits(*samples):
        batch = MicroBatch.of([Segment(tokens, tokens) for tokens in samples], CPU)
        with torch.no_grad(), forward.active():
            return forward.from_logits(batch, lambda logits, _: logits).split([len(each) for each in samples])

    before, after = logits(short, sample, short)[1], logits(edited, sample, edited)[1]
    torch.testing.assert_close(before, after, atol=1e-5, rtol=0)
    for tokens, found in zip((long, sample), logits(long, sample), strict=True):
        torch.testing.assert_close(found, plain_model(tiny_model(family))(tokens[None]).logits[0], atol=1e-4, rtol=1e-4)


EXECUTIONS = {
    "recomputed": {"activation_checkpointing": True, "micro_batch_tokens": 600},
    "unfused": {"disable_optimizations": "fused_layers,fused_loss,grouped_experts"},
    "stock": {"fast_path": False},
}


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("family", exhaustive_but(["gemma2", "gemma4_moe", "lfm2"]))
def test_execution_does_not_change_the_gradients(settings, tiny_model, family, execution):
    assert_first_step_matches(settings | LORA | PACKED | EXECUTIONS[execution] | {"model_name": tiny_model(family)})


@pytest.mark.parametrize("family", exhaustive_but(["gpt_oss", "qwen3_5"]))
def test_with_flash_attention_and_a_long_shared_prefix(settings, tiny_model, family, monkeypatch, capsys):
    start = "A: So it begins, as it always does. " * 8
    rows = [{"dialogue": start + "B: yes" * number, "summary": "Done " * number} for number in range(1, 5)]
    for module in (flat, self_check):
        monkeypatch.setattr(module, "has_flash", lambda *_: True)
    with flash_on_cpu():
        assert_first_step_matches(
            settings | {"model_name": tiny_model(family), "dataset": write_jsonl("a.jsonl", rows)}
        )
    assert_all_fast(capsys)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", exhaustive_but([]))
def test_bf16_stays_on_the_fast_path_and_near_the_oracle(settings, brief_files, tiny_model, family, method, capsys):
    settings |= brief_files | METHODS[method] | {"model_name": tiny_model(family), "mixed_precision": "bf16"}
    loss, gradients, right_loss, right = first_step(settings | {"run_validation": False, "save_model": False})
    assert_all_fast(capsys)
    found, wanted = (torch.cat([each[name].flatten() for name in right]) for each in (gradients, right))
    assert loss == pytest.approx(right_loss, rel=0.01) and torch.cosine_similarity(found, wanted, 0) > 0.95


@pytest.mark.parametrize(
    "family", exhaustive_but(["gemma4", "lfm2"], ["gemma3", "gemma4", "lfm2", "olmo2", "phi4", "qwen3_5"])
)
def test_recomputed_layers_drop_what_they_dropped_before(settings, tiny_model, family):
    def gradients(recomputed):
        given = {"model_name": tiny_model(family), "activation_checkpointing": recomputed, "max_train_step": 2}
        given |= {"use_peft": True, "target_modules": "all-linear", "lora_dropout": 0.3, "micro_batch_tokens": 600}
        run = finetune.prepare(**settings | PACKED | given | {"output_dir": str(recomputed)})
        steps = record_gradients(run)
        run.train()
        return steps[1]

    assert_tensors_match(gradients(True), gradients(False), relative=True)
