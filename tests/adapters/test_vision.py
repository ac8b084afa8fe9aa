import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import finetune
from finetune.errors import InputError
from tests.adapters.methods import NF4
from tests.support.oracle import assert_steps_match, assert_tensors_match
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, train_each, weights_file
from tests.vision.models import VisionOracle, stock_inputs

# In the tiny Mllama, layer 1 is the one with cross-attention.
SEEING = {
    "mllama": r"vision_model|multi_modal_projector|language_model\.layers\.1\.",
    "idefics3": r"vision_model|connector",
}


def weights(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).state_dict()


def assert_only_the_seeing_parts_changed(settings, family):
    before, after = weights(settings["model_name"]), weights(settings["output_dir"])
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search(SEEING[family], name)}


@pytest.mark.parametrize("family", SEEING)
def test_freeze_llm_only_changes_exactly_the_parts_that_see(vision_settings, export, family):
    """Some steps hold only text, which reaches no trained weight. Weight decay moves all that are trained."""
    settings = vision_settings(family) | {"freeze_LLM_only": True, "batch_size_training": 1, "weight_decay": 0.1}
    finetune.main(**settings | {"run_validation": False})
    assert_only_the_seeing_parts_changed(settings, family)
    assert weights_file(export("out/checkpoint-7")) == weights_file("out")


def test_freeze_llm_only_matches_the_oracle_on_two_ranks(vision_settings):
    settings = vision_settings() | {"freeze_LLM_only": True, "num_epochs": 2, "run_validation": False}
    cases = [settings | {"batch_size_training": 4, "enable_fsdp": on, "output_dir": str(on)} for on in (False, True)]
    job = Job(2, train_each, *cases)
    oracle = VisionOracle(settings, finetune.prepare(**settings | {"batch_size_training": 8}))
    for name, parameter in oracle.model.named_parameters():
        parameter.requires_grad_(bool(re.search(SEEING["mllama"], name)))
    lines = oracle.train()
    job.results()
    for case in cases:
        assert_steps_match(metrics(case["output_dir"]), lines)
        assert_tensors_match(weights(case["output_dir"]), oracle.model.state_dict())
        assert_only_the_seeing_parts_changed(case, "mllama")


@pytest.mark.parametrize(("family", "more"), [("mllama", {}), ("idefics3", {"add_tokens": "Noise"})])
def test_qlora_on_a_vision_model_exports_what_it_trained(vision_settings, export, family, more):
    settings = vision_settings(family) | LORA | NF4 | more | {"lr": 1e-2, "batch_size_training": 7}
    run = finetune.prepare(**settings | {"run_validation": False})
    run.train()
    merged = AutoModelForImageTextToText.from_pretrained(export("out"))
    content = [{"type": "image", "path": "0.png"}, {"type": "text", "text": "Noise?"}]
    inputs = stock_inputs(
        AutoProcessor.from_pretrained("out"), [{"role": "user", "content": content}], Path(settings["dataset"]).parent
    )
    with torch.no_grad():
        torch.testing.assert_close(merged(**inputs).logits, run.model.eval()(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_the_vocabulary_of_mllama_cannot_grow(vision_settings):
    with pytest.raises(InputError, match="Leave out --add_tokens"):
        finetune.prepare(**vision_settings() | {"add_tokens": "<a>"})
