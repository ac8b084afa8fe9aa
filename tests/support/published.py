"""The sizes that Meta publishes for its models. A config is all that the planner needs."""

from transformers import AutoConfig

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
_SIZES = {
    "1B": (2048, 8192, 16, 32, True),
    "3B": (3072, 8192, 28, 24, True),
    "8B": (4096, 14336, 32, 32, False),
    "70B": (8192, 28672, 80, 64, False),
}


def llama_config(size):
    if size == "11B":
        return AutoConfig.for_model("mllama")  # whose defaults are these
    sizes = dict(zip(_NAMES, _SIZES[size], strict=True))
    return AutoConfig.for_model("llama", num_key_value_heads=8, vocab_size=128256, **sizes)
