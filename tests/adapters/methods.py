"""Ways to train a part of a model, each with its oracle: plain peft on a dense copy of the base model."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import bitsandbytes as bnb
import torch
from peft import AdaptionPromptConfig, LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.oracle import Oracle, trained
from tests.support.tiny import VOCABULARY

TOKENS = ["[CALL]", "<done>"]
NEW_ROWS = [VOCABULARY, VOCABULARY + 1]
PROBE = torch.arange(VOCABULARY - 40, VOCABULARY)[None]


@dataclass(frozen=True)
class Method:
    family: str = "llama3"
    flags: dict = field(default_factory=dict)
    lora: dict | None = None  # as both finetune and peft spell it
    rows: dict | list | None = None  # what peft has to be told besides

    def settings(self, base, tiny_model):
        lora = {} if self.lora is None else {"use_peft": True, "lora_config": {"r": 4, "lora_dropout": 0.0} | self.lora}
        return base | {"model_name": tiny_model(self.family)} | lora | self.flags

    def peft_config(self):
        if "peft_method" in self.flags:
            return AdaptionPromptConfig(task_type="CAUSAL_LM", **self.flags["llama_adapter_config"])
        if self.lora is None:
            return None
        options = {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]} | copy.deepcopy(self.lora)
        return LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=self.rows, **options)


NF4 = {"quantization": "4bit", "quantization_config": {"quant_type": "nf4", "use_double_quant": True}}
METHODS = {
    "nf4": Method(flags=NF4, lora={"target_modules": "all-linear", "use_rslora": True}),
    "fp4_dora": Method("awkward_tied", {"quantization": "4bit"}, {"use_dora": True, "modules_to_save": ["up_proj"]}),
    "int8": Method("awkward_tied", {"quantization": "true"}, {"target_modules": ["o_proj"], "bias": "lora_only"}),
    "dora": Method(lora={"use_dora": True, "target_modules": ["embed_tokens", "down_proj", "lm_head"]}),
    "saved_head": Method("smollm", lora={"modules_to_save": ["lm_head", "norm"]}),
    "tokens": Method(flags={"add_tokens": TOKENS}, lora={}, rows={"embed_tokens": NEW_ROWS, "lm_head": NEW_ROWS}),
    "tied_tokens": Method("smollm", NF4 | {"add_tokens": ",".join(TOKENS)}, lora={}, rows=NEW_ROWS),
    "llama_adapter": Method(
        flags={
            "use_peft": True,
            "peft_method": "llama_adapter",
            "llama_adapter_config": {"adapter_len": 3, "adapter_layers": 2},
        }
    ),
    "frozen": Method(flags={"freeze_layers": True, "num_freeze_layers": 1}),
}


def dequantised(weight, settings):
    """Quantised by bitsandbytes' parameter classes, as transformers would load it, and read back by the definition."""
    if settings["quantization"] != "4bit":
        held = bnb.nn.Int8Params(weight.clone(), requires_grad=False).to("cpu")
        return bnb.functional.int8_vectorwise_dequant(held.data, held.SCB)
    options = settings.get("quantization_config", {})
    kind, double = options.get("quant_type", "fp4"), options.get("use_double_quant", False)
    held = bnb.nn.Params4bit(weight.clone(), quant_type=kind, compress_statistics=double).to("cpu")
    state = held.quant_state
    scales = bnb.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if double else state.absmax
    values = state.code[torch.stack([held.data >> 4, held.data & 15], -1).flatten().long()]
    return (values * scales.repeat_interleave(64)[: len(values)]).view(weight.shape)


def save_dense_base(settings, folder, dtype=torch.float32):
    """The model and the tokenizer as a run with these settings should see them."""
    model = AutoModelForCausalLM.from_pretrained(settings["model_name"], dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(settings["model_name"])
    kept = ("lm_head", *settings.get("lora_config", {}).get("modules_to_save", ()))
    for name, layer in model.named_modules():
        if settings.get("quantization") and isinstance(layer, nn.Linear) and not name.endswith(kept):
            layer.weight.data.copy_(dequantised(layer.weight.data, settings))
    if settings.get("add_tokens"):
        tokenizer.add_tokens(TOKENS)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight.data[VOCABULARY:] = end.weight.data[:VOCABULARY].mean(0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class MethodOracle(Oracle):
    """Of the run's starting weights it takes only the random ones. peft derives the others."""

    def __init__(self, method, settings, run, folder, dtype=torch.float32):
        self.dense = save_dense_base(settings, folder, dtype)
        super().__init__(settings | {"model_name": self.dense, "use_peft": False}, run)
        if config := method.peft_config():
            self.model = get_peft_model(self.model, config)
            kinds = ("lora_A", "lora_embedding_B", "adaption_prompt")
            drawn = {name: weight for name, weight in trained(run.model).items() if any(map(name.count, kinds))}
            assert not self.model.load_state_dict(drawn, strict=False).unexpected_keys
        else:
            self.model.model.layers[0].requires_grad_(False)

    def load(self, folder):
        """What plain transformers and peft make of a saved model or adapter."""
        if not Path(folder, "adapter_config.json").exists():
            return AutoModelForCausalLM.from_pretrained(folder)
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.dense), folder)

    def assert_same_function(self, model):
        tokens = torch.cat([PROBE, torch.arange(VOCABULARY, self.model.config.vocab_size)[None], PROBE[:, :3]], dim=1)
        with torch.no_grad():
            expected = self.model(input_ids=tokens).logits
            torch.testing.assert_close(model.eval()(input_ids=tokens).logits, expected, atol=1e-4, rtol=1e-4)
