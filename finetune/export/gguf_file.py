"""A Llama as a GGUF file, which llama.cpp and Ollama run."""

from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from finetune.errors import InputError
from finetune.export.gguf_vocabulary import Vocabulary
from finetune.export.pretrained import ties_of, without_repeats
from finetune.export.safetensors_files import blocks_of, refuse_overflow
from finetune.export.trained import Trained
from finetune.weights.lazy import Lazy, Plan, stream

_KINDS = {"q8_0": Kind.Q8_0, "q4_0": Kind.Q4_0}


class GgufFile:
    """Building one checks that the model can be written."""

    NAME = "model.gguf"

    def __init__(self, trained: Trained, dtype: str) -> None:
        model = trained.transformer
        self._config: Any = model.config
        self._kind = _KINDS.get(dtype, Kind.F16)
        _check_architecture(self._config, self._kind)
        self.vocabulary = Vocabulary(trained.tokenizer, model.generation_config, model.config.vocab_size)
        # An adapter is merged in fp32, so that the file's own rounding is the only one.
        plain = without_repeats(trained.plain_plan(None, merged_dtype=torch.float32), ties_of(model))
        self._plan = _renamed(plain, self._config)
        self._output = "output.weight" if "output.weight" in self._plan else "token_embd.weight"

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
        self._describe(writer)
        self.vocabulary.add_to(writer)
        for name, lazy in self._plan.items():
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[self._kind_of(name)]
            size = lazy.meta.numel() // block_size * block_bytes
            writer.add_tensor_info(name, lazy.meta.shape, np.dtype(np.float32), size, self._kind_of(name))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # The writer takes whole tensors only, and a converted copy of the embedding would double the memory.
        with path.open("ab") as file:
            writer.write_padding(file, file.tell())
            for name, tensor in stream(self._plan):
                for block in blocks_of(tensor):
                    if self._kind_of(name) != Kind.F32:  # a quantised block's scale is an fp16 too
                        refuse_overflow(name, block.half(), "Use --format hf.")
                    file.write(gguf.quantize(block.float().numpy(), self._kind_of(name)).data)
                    del block
                del tensor  # before the next one is made
                writer.write_padding(file, file.tell())

    def _kind_of(self, name: str) -> Kind:
        """Vectors are small, and four bits in the head cost much more quality than they save space."""
        if self._plan[name].meta.ndim == 1:
            return Kind.F32
        return Kind.Q8_0 if self._kind == Kind.Q4_0 and name == self._output else self._kind

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self._config, self._config.rope_parameters
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self._kind.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])


def _check_architecture(config: Any, kind: Kind) -> None:
    def refusal(what: str) -> InputError:
        return InputError(
            f"GGUF export does not support {what}. Use --format hf, and convert that with llama.cpp's "
            "convert_hf_to_gguf.py."
        )

    if config.model_type != "llama":
        raise refusal(f"the {config.model_type} architecture, only llama")
    if getattr(config, "auto_map", None):
        raise refusal("a model that comes with code of its own")
    if config.hidden_act != "silu":
        raise refusal(f"the activation {config.hidden_act}")
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3"):
        raise refusal(f"{config.rope_parameters['rope_type']} RoPE scaling")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise refusal("partial_rotary_factor")
    block_size = gguf.GGML_QUANT_SIZES[kind][0]
    for width in (config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim):
        if width % block_size:
            raise InputError(
                f"{kind.name} needs rows that divide into blocks of {block_size}, and this model has rows of {width}. "
                "Use --dtype f16."
            )


def _renamed(plain: Plan, config: Any) -> Plan:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    plan: Plan = {}
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config, torch.device("cpu"))[0]
        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        plan["rope_freqs.weight"] = Lazy(scaled.to("meta"), lambda: unscaled / scaled)  # llama.cpp divides by these
    for name, lazy in plain.items():
        is_rotated = name.split(".")[-2] in ("q_proj", "k_proj")
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert renamed is not None, name
        plan[renamed] = Lazy.of(partial(_interleaved, config.head_dim), lazy) if is_rotated else lazy
    return plan


def _interleaved(head_dim: int, rows: torch.Tensor) -> torch.Tensor:
    """transformers rotates the two halves of a head together, and llama.cpp each pair of neighbours."""
    return torch.unflatten(rows, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
