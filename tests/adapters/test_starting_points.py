"""A saved adapter, and a base model whose chat tokens are untrained."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune.errors import InputError
from tests.adapters.methods import PROBE
from tests.data.chat_tokenizers import chatml, stock_template
from tests.support.ranks import Job
from tests.support.runs import LORA, train_each, weights_file


def continuing(case, **changes):
    """Nothing but the folder says what the adapter is. With a rate of zero, it has to come out as it went in."""
    own = ("lora_config", "llama_adapter_config", "peft_method", "add_tokens")
    kept = {name: value for name, value in case.settings.items() if name not in own}
    return kept | {"from_peft_checkpoint": case.folder, "lr": 0, "max_train_step": 1, "output_dir": "out"} | changes


@pytest.mark.parametrize("name", ["fp4_dora", "tokens", "llama_adapter"])
def test_a_saved_adapter_is_taken_up_with_its_config_and_tokens(finished, name, capsys):
    case = finished(name)
    assert finetune.main(**continuing(case))["eval_loss"] == case.run.evaluate()["eval_loss"]
    assert weights_file("out") == weights_file(case.folder)
    assert "has a chat template" not in capsys.readouterr().err


def test_shards_and_stages_take_it_up_too(finished):
    layouts = [("fp4_dora", {"enable_fsdp": True}), ("tied_tokens", {"pipeline_parallel": 2})]
    layouts += [("dora", {"enable_fsdp": True, "fsdp_cpu_offload": True})]
    cases = [continuing(finished(name), output_dir=name, val_batch_size=1, **flags) for name, flags in layouts]
    [results, _] = Job(2, train_each, *cases).results()
    for name, _ in layouts:
        assert weights_file(name) == weights_file(finished(name).folder)
    assert results[1]["eval_loss"] == pytest.approx(finished("tied_tokens").run.evaluate()["eval_loss"], abs=1e-4)


@pytest.fixture
def foreign(settings):
    """An adapter that plain peft saved, with embeddings that were resized at random."""
    tokenizer = AutoTokenizer.from_pretrained(settings["model_name"])
    tokenizer.add_tokens(["[CALL]"])
    model = AutoModelForCausalLM.from_pretrained(settings["model_name"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(target_modules=r".*\.1\..*k_proj", init_lora_weights=False))
    model.save_pretrained("foreign", save_embedding_layers=True)
    tokenizer.save_pretrained("foreign")
    settings |= {"use_peft": True, "from_peft_checkpoint": "foreign", "lr": 0, "max_train_step": 1, "save_steps": 1}
    return model


def test_the_embeddings_that_an_adapter_brings_reach_every_export(settings, foreign, export):
    finetune.main(**settings)
    tokens = torch.cat([torch.tensor([[512]]), PROBE], dim=1)
    for origin, folder in (("out", "a"), ("out/checkpoint-1", "b")):
        merged = AutoModelForCausalLM.from_pretrained(export(origin, folder))
        torch.testing.assert_close(merged(tokens).logits, foreign(tokens).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_does_not_fit_is_refused(settings, foreign, tiny_model):
    def refused(message, **changes):
        with pytest.raises(InputError, match=message):
            finetune.prepare(**settings | changes)

    refused("in another shape.*--tokenizer_name", tokenizer_name=settings["model_name"])
    refused("in another shape", model_name=tiny_model("llama2"))
    refused("has no rows for them", add_tokens="<new>")
    refused("holds no adapter_config.json", from_peft_checkpoint=settings["model_name"])
    file, config = Path("foreign/adapter_model.safetensors"), Path("foreign/adapter_config.json")
    save_file({name: tensor for name, tensor in load_file(file).items() if "lora_B" not in name}, file)
    refused("lora_B.weight not at all")
    plain = json.loads(config.read_text())
    config.write_text(json.dumps(plain | {"init_lora_weights": "pissa"}))
    refused("initialisation pissa")
    config.write_text(json.dumps(plain | {"kasa_config": {"beta": 1e-4}}))
    refused("uses kasa_config")


@pytest.fixture
def base_model(settings):
    """Its rows for the chat tokens are as pre-training leaves them."""
    model = AutoModelForCausalLM.from_pretrained(settings["model_name"])
    model.resize_token_embeddings(520, mean_resizing=False)
    model.get_output_embeddings().weight.data[512:] = 0
    model.save_pretrained("model")
    tokenizer = copy.deepcopy(chatml())
    tokenizer.chat_template = stock_template("smollm2")
    tokenizer.save_pretrained("model")
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}]
    settings |= {"model_name": "model", "dataset": rows, "eval_dataset": None, "run_validation": False}
    return tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])


def test_untrained_chat_tokens_get_their_rows_trained_so_that_the_model_stops(settings, base_model, export, capsys):
    run = finetune.prepare(
        **settings | LORA | {"num_epochs": 30, "lr": 2e-2, "gamma": 1, "save_model": False, "save_steps": 30}
    )
    assert "never trained on <|im_start|>, <|im_end|>, so those tokens' rows train" in capsys.readouterr().err
    run.train()
    assert run.generate("Hi", 10) == "Yes?"
    before, after = (load_file(next(Path(folder).glob("*.safetensors"))) for folder in ("model", export("out")))
    for end in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (before[end] != after[end]).any(1).nonzero().flatten().tolist() == sorted(base_model)


def test_an_adapter_without_rows_is_refused_on_them(settings, base_model):
    with pytest.raises(InputError, match=r"never trained on <\|im_start\|>.*--peft_method lora.*--chat_template plain"):
        finetune.prepare(**settings, use_peft=True, peft_method="llama_adapter")
