import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import finetune
from finetune.errors import InputError
from finetune.weights.gather import Gatherer
from tests.support.oracle import assert_tensors_match
from tests.support.ranks import Job
from tests.support.runs import LORA, train_each

FSDP = {"enable_fsdp": True}


def loaded(settings):
    """Every weight under each of its names, every buffer, and whether the head is the embedding."""
    model = finetune.prepare(**settings).model
    weights = model.named_parameters(remove_duplicate=False)
    whole = {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach() for name, weight in weights
    }
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return whole | dict(model.named_buffers()), tied, model.generation_config.to_dict()


def loaded_each(*runs):
    return [loaded(settings) for settings in runs]


def assert_loaded_alike(actual, expected):
    assert_tensors_match(actual[0], expected[0], tolerance=0)
    assert [tensor.dtype for tensor in actual[0].values()] == [tensor.dtype for tensor in expected[0].values()]
    assert actual[1:] == expected[1:]


def test_sharded_loading_equals_a_normal_load_bit_for_bit(settings, tiny_model, tokenizer):
    several_files = shutil.copytree(tiny_model("qwen2"), "several", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny_model("qwen2")).save_pretrained(several_files, max_shard_size="40KB")
    larger = copy.deepcopy(tokenizer)
    larger.add_tokens(["<a>", "<b>"])
    larger.save_pretrained("larger")
    tied = {"model_name": tiny_model("smollm")}
    variants = [
        {},
        tied,
        {"model_name": several_files},
        LORA | {"mixed_precision": "bf16"},
        LORA | tied | {"r": 2},  # fewer rows than ranks
        {"tokenizer_name": "larger"},
        LORA | tied | {"tokenizer_name": "larger"},
    ]
    expected = loaded_each(*(settings | variant for variant in variants))
    assert [is_tied for _, is_tied, _ in expected] == [False, True, False, False, True, False, True]
    for on_one_rank in Job(3, loaded_each, *(settings | FSDP | variant for variant in variants)).results():
        for actual, wanted in zip(on_one_rank, expected, strict=True):
            assert_loaded_alike(actual, wanted)


def test_weights_from_a_dcp_folder(settings):
    finetune.main(**settings | {"output_dir": "tuned"})
    state = AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    dcp.save(state, checkpoint_id="flat", no_dist=True)
    dcp.save({"model": state, "step": 3}, checkpoint_id="nested", no_dist=True)
    weightless = shutil.copytree(settings["model_name"], "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    settings |= LORA | {"model_name": weightless}
    runs = [settings | FSDP | {"dcp_path": folder} for folder in ("flat", "nested", "tuned/checkpoint-6")]
    expected = loaded(settings | {"model_name": "tuned"})
    for actual in Job(2, loaded_each, *runs).results()[1]:
        assert_tensors_match(actual[0], expected[0], tolerance=0)


def refusals(*runs):
    messages = []
    for settings in runs:
        with pytest.raises(InputError) as error:
            finetune.prepare(**settings)
        messages.append(str(error.value))
    return messages


def test_files_that_do_not_fill_the_model_are_refused(settings):
    def edited(name, without=None, **config):
        folder = Path(shutil.copytree(settings["model_name"], name))
        weights = load_file(folder / "model.safetensors")
        weights.pop(without, None)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return settings | FSDP | {"model_name": name}

    runs = [
        edited("lacking", without="model.norm.weight"),
        edited("misshapen", intermediate_size=64),
        edited("wrongly_tied", tie_word_embeddings=True),
        edited("pickled"),
    ]
    torch.save(load_file("pickled/model.safetensors"), "pickled/pytorch_model.bin")
    Path("pickled/model.safetensors").unlink()
    lacking, misshapen, wrongly_tied, pickled = Job(2, refusals, *runs).results()[1]
    assert "lack 1 of its weights, such as model.norm.weight" in lacking
    assert "do not have the shape" in misshapen
    assert "Set tie_word_embeddings to false" in wrongly_tied
    assert "no safetensors files" in pickled


def gathered_at_the_end(settings):
    shapes, fetch = [], Gatherer.fetch

    def recording_fetch(self, leaves):
        tensors = fetch(self, leaves)
        shapes.extend(tuple(tensor.shape) for tensor in tensors)
        return tensors

    Gatherer.fetch = recording_fetch  # in this process only
    finetune.main(**settings)
    return shapes


def test_only_adapter_tensors_are_gathered_and_whole(settings):
    shapes, _ = Job(2, gathered_at_the_end, settings | FSDP | LORA).results()
    assert sorted(shapes) == sorted(
        tuple(tensor.shape) for tensor in load_file("out/adapter_model.safetensors").values()
    )
    assert len(shapes) == 2 * 7 * 2 and all(4 in shape for shape in shapes)


def test_a_sharded_run_saves_the_names_and_config_of_the_original(settings, tiny_model):
    folders = {family: tiny_model(family) for family in ("llama3", "smollm")}
    Job(
        2, train_each, *(settings | FSDP | {"model_name": folders[name], "output_dir": name} for name in folders)
    ).results()
    for name, original in folders.items():
        assert load_file(f"{name}/model.safetensors").keys() == load_file(f"{original}/model.safetensors").keys()
        saved, first = (json.loads(Path(folder, "config.json").read_text()) for folder in (name, original))
        assert {key: saved[key] for key in first} == first


def test_a_sharded_adapter_names_its_base_and_carries_grown_embeddings(settings, tokenizer):
    larger = copy.deepcopy(tokenizer)
    larger.add_tokens(["<a>"])
    larger.save_pretrained("larger")
    settings |= LORA | {"tokenizer_name": "larger"}
    finetune.main(**settings | {"output_dir": "alone"})
    Job(2, train_each, settings | FSDP | {"batch_size_training": 2}).results()
    sharded, alone = (AutoPeftModelForCausalLM.from_pretrained(folder).state_dict() for folder in ("out", "alone"))
    assert_tensors_match(sharded, alone)
    assert len(sharded["base_model.model.lm_head.weight"]) == 513
