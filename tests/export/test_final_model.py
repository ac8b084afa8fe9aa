import json
from pathlib import Path

import pytest
import torch

import finetune
from finetune.errors import TrainingError
from tests.support.runs import LORA, python

LOAD_WITHOUT_US = """
import sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder, loader in zip(sys.argv[1:], [AutoModelForCausalLM, AutoModelForCausalLM, AutoPeftModelForCausalLM]):
    tokens = AutoTokenizer.from_pretrained(folder)("Ann: tea?", return_tensors="pt").input_ids
    torch.save(loader.from_pretrained(folder)(tokens).logits, folder + ".pt")
assert "finetune" not in sys.modules
"""


def test_plain_libraries_in_a_new_process_give_the_same_logits(settings, tiny_model):
    runs = {"untied": {}, "tied": {"model_name": tiny_model("smollm")}, "adapter": LORA}
    expected = {}
    for name, changes in runs.items():
        run = finetune.prepare(**settings | changes | {"output_dir": name})
        tokens = run.tokenizer("Ann: tea?", return_tensors="pt").input_ids
        before = run.model(tokens).logits
        run.train()
        expected[name] = run.model.eval()(tokens).logits
        assert (expected[name] - before).abs().max() > 0.01
    loaded = python("-c", LOAD_WITHOUT_US, *runs)
    assert loaded.returncode == 0, loaded.stderr
    for name, logits in expected.items():
        torch.testing.assert_close(torch.load(f"{name}.pt"), logits)


@pytest.mark.parametrize("changes", [{"run_validation": False}, {"lr": 5.0}], ids=["no validation", "getting worse"])
def test_the_final_model_is_always_saved(settings, changes, capsys):
    finetune.main(**settings | changes)
    assert Path("out/model.safetensors").stat().st_mode == Path("out/run.json").stat().st_mode
    assert ("higher than before training" in capsys.readouterr().err) == ("lr" in changes)


def test_save_model_false(settings):
    finetune.main(**settings | {"save_model": False})
    assert not list(Path("out").glob("*.safetensors"))


def test_the_rope_settings_are_also_where_transformers_4_reads_them(settings):
    finetune.main(**settings | {"max_train_step": 1})
    config = json.loads(Path("out/config.json").read_text())
    assert config["rope_theta"] == 500000
    assert (config["rope_scaling"]["rope_type"], config["rope_scaling"]["factor"]) == ("llama3", 8)
    assert config["use_cache"]


def test_a_failed_save_leaves_no_half_model_and_can_be_repeated(settings, monkeypatch):
    run = finetune.prepare(**settings)

    def full_disk(folder, **_):
        Path(folder, "config.json").write_text("{}")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(run.model, "save_pretrained", full_disk)
        with pytest.raises(TrainingError, match="No space left"):
            run.train()
    assert not list(Path("out").rglob("config.json"))
    assert run.train()["steps"] == 6
    assert Path("out/model.safetensors").exists()
