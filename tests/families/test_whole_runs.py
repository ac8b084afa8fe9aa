"""What users do with every family after the first step: resuming, exporting and asking."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

import finetune
from finetune.cli import run_command
from finetune.errors import InputError
from tests.adapters.methods import NF4
from tests.families.support import (
    PROBE,
    assert_same_logits,
    exhaustive_but,
    export,
    plainly_loaded,
    save_dequantised,
)
from tests.support.oracle import Oracle, assert_steps_match, plain_model
from tests.support.runs import LORA, metrics, record_of
from tests.support.tiny import MULTIMODAL, write_jsonl

METHODS = {"full": {}, "lora": LORA, "qlora": LORA | NF4}
TWO_STEPS = {"max_train_step": 2, "save_steps": 1, "run_validation": False, "max_new_tokens": 5}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", exhaustive_but(["qwen3_moe", "gemma3_vision"]))
def test_a_run_resumes_exports_and_answers(settings, brief_files, tiny_model, family, method, capsys):
    settings |= brief_files | METHODS[method] | TWO_STEPS | {"model_name": tiny_model(family)}
    base = save_dequantised(settings) if method == "qlora" else settings["model_name"]
    run = finetune.prepare(**settings)
    oracle = Oracle(settings | {"model_name": base}, run)
    assert_steps_match((run.train(), metrics("out"))[1][:1], [oracle.backward(0) | {"learning_rate": 1e-3}])

    finetune.main(**settings | {"output_dir": "resumed", "resume_from_checkpoint": "out/checkpoint-1"})
    assert record_of("resumed") == record_of("out")

    saved = plainly_loaded("out", base)
    assert_same_logits(run.model, saved)
    for origin in ("out", "out/checkpoint-2"):
        assert_same_logits(plain_model(export(origin, origin.replace("/", "-") + "-exported")), saved)

    prompts = [{"prompt": text} for text in ("A: hi", "B: " + "and more " * 30)]
    capsys.readouterr()
    assert run_command(["generate", "--checkpoint", "out", "--dataset", write_jsonl("asked.jsonl", prompts)]) == 0
    for line in map(json.loads, capsys.readouterr().out.splitlines()):
        tokens = [run.tokenizer.bos_token_id, *run.tokenizer.encode(line["prompt"], add_special_tokens=False)]
        assert (
            line["answer"]
            == run.tokenizer.decode(greedy(saved, tokens, run.tokenizer.eos_token_id), skip_special_tokens=True).strip()
        )


@torch.no_grad()
def greedy(model, tokens, stop):
    answer = []
    while len(answer) < TWO_STEPS["max_new_tokens"] and stop not in answer:
        answer.append(int(model(input_ids=torch.tensor([tokens + answer]), use_cache=False).logits[0, -1].argmax()))
    return answer


def test_a_long_prompt_does_not_switch_the_rotary_embedding_of_a_short_one(settings, tiny_model, capsys):
    run = finetune.prepare(**settings | TWO_STEPS | {"model_name": tiny_model("phi3"), "max_new_tokens": 20})
    run.train()
    prompts = ["A: " + "so long " * 10, "B: " + "and more " * 150]
    capsys.readouterr()
    asked = write_jsonl("asked.jsonl", [{"prompt": text} for text in prompts])
    assert run_command(["generate", "--checkpoint", "out", "--dataset", asked]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["answer"] == run.generate(prompts[0])


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", exhaustive_but(["gemma3_vision", "qwen3_5_vision"], MULTIMODAL))
def test_a_multimodal_checkpoint_keeps_its_names_its_towers_and_its_processor(settings, tiny_model, family, method):
    base = Path(shutil.copytree(tiny_model(family), "base"))
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    options = {"bias": "all"} if method == "lora" else {}
    finetune.main(**settings | METHODS[method] | TWO_STEPS | options | {"model_name": "base", "weight_decay": 0.1})
    before = load_file(base / "model.safetensors")
    for folder in map(Path, (export("out"), *["out"] * (method == "full"))):
        after = load_file(*folder.glob("*.safetensors"))
        assert after.keys() == before.keys()
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert changed and all("language_model" in name or "lm_head" in name for name in changed)
        assert AutoConfig.from_pretrained(folder).architectures == AutoConfig.from_pretrained(base).architectures
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 28}'


@pytest.mark.parametrize(("family", "added"), [("qwen3_5_vision", None), ("gemma4_vision", "<new>")])
def test_the_model_card_of_an_adapter_on_a_multimodal_base_loads_it(settings, tiny_model, family, added):
    run = finetune.prepare(**settings | LORA | TWO_STEPS | {"model_name": tiny_model(family), "add_tokens": added})
    run.train()
    card, names = Path(export("out", "FOLDER", format="adapter"), "README.md").read_text(), {}
    exec(card.split("```python\n")[1].split("```")[0], names)
    assert_same_logits(names["model"], run.model)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", exhaustive_but(["gemma4"], ["gemma3", "gemma3_vision", "gemma4", "qwen3_5_vision"]))
def test_added_tokens(settings, tiny_model, family, method):
    rows = [{"prompt": f"Say <new> {number}", "completion": "<new>"} for number in range(8)]
    settings |= {"model_name": tiny_model(family), "dataset": write_jsonl("new.jsonl", rows), "add_tokens": "<new>"}
    run = finetune.prepare(**settings | METHODS[method] | TWO_STEPS)
    run.train()
    tokens = torch.cat([PROBE, torch.tensor([[len(run.tokenizer) - 1, 7]])], 1)
    found, wanted = (model(input_ids=tokens).logits for model in (plain_model(export("out")), run.model.eval()))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_column_of_images_that_a_run_on_text_leaves_out_is_named(settings, tiny_model, capsys):
    rows = write_jsonl("shown.jsonl", [{"question": "What is it?", "answer": "A cat.", "image": "cat.png"}])
    finetune.prepare(**settings | {"model_name": tiny_model("gemma3_vision"), "dataset": rows})
    assert "warning: Only this model's language part trains" in capsys.readouterr().err


def test_an_image_token_that_the_model_has_no_row_for_stays_out_of_the_adapter(settings, tiny_model):
    """As in Gemma 3 1B."""
    base = shutil.copytree(tiny_model("gemma3"), "base")
    tokenizer = AutoTokenizer.from_pretrained(base, extra_special_tokens={"image_token": "<image_soft_token>"})
    tokenizer.save_pretrained(base)
    run = finetune.prepare(**settings | LORA | TWO_STEPS | {"model_name": base})
    run.train()
    assert run.tokenizer.image_token_id == plain_model(base).config.vocab_size
    for folder in ("out", export("out/checkpoint-2", format="adapter")):
        assert all(".lora_" in name for name in load_file(Path(folder, "adapter_model.safetensors")))
    found, wanted = PeftModel.from_pretrained(plain_model(base), "out")(PROBE).logits, run.model.eval()(PROBE).logits
    torch.testing.assert_close(found, wanted[..., :-1], atol=1e-4, rtol=1e-4)
    assert_same_logits(plain_model(export("out", "merged")), run.model)


@pytest.mark.parametrize("family", exhaustive_but(["gemma3_vision"], ["gemma3_vision", "gemma4_vision"]))
def test_a_head_that_was_trained_apart_is_not_tied_in_either_config(settings, tiny_model, family):
    apart = {"model_name": tiny_model(family), "modules_to_save": "embed_tokens,lm_head"}
    finetune.main(**settings | LORA | TWO_STEPS | apart)
    config = json.loads(Path(export("out"), "config.json").read_text())
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", {"target_modules": "gate_proj,up_proj,down_proj"}),
        ("mixtral", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
def test_an_adapter_on_the_experts_alone_or_on_all_but_them(settings, tiny_model, family, flags):
    run = finetune.prepare(**settings | TWO_STEPS | flags | {"model_name": tiny_model(family), "use_peft": True})
    run.train()
    assert_same_logits(plain_model(export("out")), run.model)
    assert_same_logits(plainly_loaded("out", tiny_model(family)), run.model)
    assert ("experts.down_proj" in Path("exported/README.md").read_text()) == (family == "qwen3_moe")


def test_dora_on_named_experts_is_refused(settings, tiny_model):
    flags = {"model_name": tiny_model("qwen3_moe"), "use_peft": True, "use_dora": True}
    with pytest.raises(InputError, match="up_proj means this model's experts, which DoRA cannot adapt"):
        finetune.prepare(**settings | flags | {"target_modules": "q_proj,up_proj"})


LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3", {"rope_theta": 5e5, "rope_local_base_freq": 2e4, "rope_scaling": LINEAR}),
        ("phi3", {"rope_scaling": {"type": "longrope", **LONG}, "original_max_position_embeddings": 256}),
        ("phi4", {"partial_rotary_factor": 0.75}),
        ("qwen3_moe", {"num_experts": 6}),
    ],
)
def test_an_export_has_the_keys_that_transformers_4_reads(tiny_model, family, keys):
    base = shutil.copytree(tiny_model(family), "base")
    config = AutoConfig.from_pretrained(base)
    if family == "gemma3":
        config.rope_parameters["full_attention"] = LINEAR | {"rope_theta": 5e5}
        config.rope_parameters["sliding_attention"]["rope_theta"] = 2e4
    config.save_pretrained(base)
    assert json.loads(Path(export(base), "config.json").read_text()).items() >= keys.items()
    assert_same_logits(plain_model("exported"), plain_model(base))
