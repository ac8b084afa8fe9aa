import pytest
import torch

import finetune
from finetune.commands import train, trainable
from finetune.config.load import load_settings, notices
from finetune.errors import InputError
from finetune.parallel.world import PlannedWorld

PEFT = {"use_peft": True}
LLAMA_ADAPTER = PEFT | {"peft_method": "llama_adapter"}
SPLIT = PEFT | {"tensor_parallel": 2}
REFUSED = [
    ({"quantization": "4bit"}, "Add --use_peft"),
    (PEFT | {"quantization": "3bit"}, "'4bit' or '8bit'"),
    (PEFT | {"quantization": "true", "enable_fsdp": True}, "Use --quantization 4bit"),
    (SPLIT | {"quantization": "4bit"}, "4bit with --enable_fsdp"),
    (
        PEFT | {"quantization": "4bit", "compute_dtype": "bf16", "use_fp16": True, "mixed_precision": "auto"},
        "contradicts",
    ),
    ({"from_peft_checkpoint": "somewhere"}, "Add --use_peft"),
    (PEFT | {"from_peft_checkpoint": "./nowhere"}, "holds no adapter_config.json"),
    (PEFT | {"freeze_layers": True}, "Give one of them"),
    ({"freeze_layers": True, "freeze_LLM_only": True}, "Leave out --freeze_layers"),
    ({"freeze_layers": True, "num_freeze_layers": 3}, "at most the model's 2"),
    ({"freeze_LLM_only": True}, "has none"),
    (LLAMA_ADAPTER | {"enable_fsdp": True}, "--enable_fsdp.*--peft_method lora"),
    (LLAMA_ADAPTER | {"tensor_parallel": 2}, "--tensor_parallel.*--peft_method lora"),
    (LLAMA_ADAPTER | {"adapter_layers": 3}, "at most the model's 2"),
    (LLAMA_ADAPTER | {"family": "qwen3"}, "is a qwen3 model"),
    (LLAMA_ADAPTER | {"add_tokens": "<a>"}, "--peft_method lora"),
    (SPLIT | {"use_dora": True}, "use_dora.*--enable_fsdp"),
    (SPLIT | {"modules_to_save": "lm_head"}, "modules_to_save.*--enable_fsdp"),
    (SPLIT | {"add_tokens": "<a>"}, "single rows.*--enable_fsdp"),
    (PEFT | {"modules_to_save": "lm_head,nrom"}, "names nrom.*norm"),
    (PEFT | {"modules_to_save": "q_proj"}, "in one of them"),
    (PEFT | {"modules_to_save": "layers"}, "does not fit"),
    (PEFT | {"family": "smollm", "modules_to_save": "lm_head", "add_tokens": "<a>"}, "both embed_tokens and lm_head"),
    ({"add_tokens": "<s>"}, "--parse_special_tokens"),
]


@pytest.mark.parametrize(("flags", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_it_is_refused_before_weights_load(settings, tiny_model, monkeypatch, flags, message):
    flags = dict(flags)
    peers = flags.get("tensor_parallel", 1)
    monkeypatch.setattr(train, "join_world", lambda *_, **__: PlannedWorld(0, peers, torch.device("cpu"), None, peers))
    monkeypatch.setattr(trainable, "build_model", lambda *_: pytest.fail("the weights were loaded"))
    settings["model_name"] = tiny_model(flags.pop("family", "llama3"))
    with pytest.raises(InputError, match=message):
        finetune.prepare(**settings | flags)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nf4", {"quantization": None}, r"--quantization is none \(it was 4bit\)"),
        ("nf4", {"quant_type": "fp4"}, "quant_type is fp4"),
        ("nf4", {"use_double_quant": False}, "use_double_quant is false"),
        ("nf4", {"use_rslora": False}, "use_rslora is false"),
        ("nf4", {"modules_to_save": "norm"}, r"modules_to_save is norm \(it was none\)"),
        ("frozen", {"num_freeze_layers": 2}, "num_freeze_layers is 2"),
        ("llama_adapter", {"adapter_len": 4}, "adapter_len is 4"),
    ],
)
def test_a_resume_keeps_the_method(finished, name, change, message):
    case = finished(name)
    with pytest.raises(InputError, match=message):
        finetune.prepare(**case.settings | change | {"output_dir": "out", "resume_from_checkpoint": case.folder})


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ({"num_freeze_layers": 2}, "--num_freeze_layers has no effect without --freeze_layers."),
        (PEFT | {"adapter_len": 2}, "--llama_adapter_config has no effect without --peft_method llama_adapter."),
        (LLAMA_ADAPTER | {"r": 2}, "--lora_config has no effect without --peft_method lora."),
        (PEFT | {"quantization": True, "quant_type": "nf4"}, "has no effect without --quantization 4bit."),
        (PEFT | {"from_peft_checkpoint": "a", "r": 2}, "--from_peft_checkpoint brings its own config."),
    ],
)
def test_a_setting_without_effect_gets_a_notice(flags, notice):
    [said] = notices(load_settings({"model_name": "a/b"} | flags))
    assert said.endswith(notice)


@pytest.mark.parametrize("typed", ["[A], [B]", "['[A]', '[B]']", ["[A]", "[B]"]])
def test_a_tokens_brackets_are_its_own(typed):
    assert load_settings({"model_name": "a/b", "add_tokens": typed}).add_tokens == ("[A]", "[B]")
