"""Tiny random Llamas with each kind of tokenizer that GGUF export knows."""

import json
import re
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.tiny import demo_rows

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def stock_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def llama_3_tokenizer():
    from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer

    meta = MetaTokenizer.get_instance()
    vocabulary = resources.files("llama_models.llama3") / "tokenizer.model"
    converter = TikTokenConverter(str(vocabulary), pattern=meta.pat_str, extra_special_tokens=list(meta.special_tokens))
    return PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(),
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
        chat_template=stock_template("llama3"),
    )


def sentencepiece_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts = (text.replace("\n", " ") for row in demo_rows("train") for text in row.values())
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=640, special_tokens=reserved, show_progress=False)
    )
    vocab = json.loads(backend.to_str())["model"]["vocab"]
    # As in Llama 2's file, any two tokens that spell a third may merge, and earlier tokens merge first.
    pairs = [(token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token))]
    return LlamaTokenizer(vocab=vocab, merges=[pair for pair in pairs if vocab.keys() >= set(pair)])


def save_llama(folder, tokenizer, spare_rows=0, **changes):
    shape = {
        "vocab_size": len(tokenizer) + spare_rows,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # sharp attention, so that a wrong rotation shows
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**shape | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
            parameter.copy_(parameter.half())
        # llama-server fails a request whose answer is not valid UTF-8, so the model never chooses a lone byte.
        unsafe = [n for token, n in tokenizer.get_vocab().items() if re.search("[^!-~\u0120\u2581]|<0x", token)]
        model.lm_head.weight[unsafe] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
