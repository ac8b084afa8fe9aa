"""What is checked: each case is a small model, its rows, and the flags of `train` that lead to one fast path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from finetune.errors import InputError

# The lengths of a row's pieces. Rows that start with the same lengths start with the same tokens.
Rows = Sequence[tuple[int, ...]]

_SHORT: Rows = [(2,), (9,), (33,), (64,), (100,), (127,)]
_MEDIUM: Rows = [(130,), (257,), (400,), (20,)]
_LONG: Rows = [(1100,), (1300,), (50,)]
_SHORT_PREFIX: Rows = [(12, 150), (12, 70), (12, 201), (40,)]
_LONG_PREFIX: Rows = [(600, 20), (600, 35), (600, 9), (600, 2), (600, 140)]
_BRANCHES: Rows = [(300, 200, 10), (300, 200, 31, 5), (300, 200, 31), (300, 90, 7), (300, 90, 25), (8, 60), (8, 135)]

_HEADS_OF_128 = {"head_dim": 128}
_WINDOW = {"model_type": "mistral", "sliding_window": 16}  # narrow, so that one key too many shows
_ONE_WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
_TIED = {"tie_word_embeddings": True}
_ALTERNATING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_2 = {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_ALTERNATING}
_GEMMA_2 |= {"query_pre_attn_scalar": 48, **_TIED}
_GEMMA_3 = {"model_type": "gemma3_text", "head_dim": 256, **_ALTERNATING, **_TIED}
_GEMMA_4 = {"model_type": "gemma4_text", "global_head_dim": 512, "hidden_size_per_layer_input": 0, **_ALTERNATING}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 24, "long_factor": [4.0] * 24}
_PHI = {"model_type": "phi3", "head_dim": 64, "hidden_size": 256, "original_max_position_embeddings": 110}
_PHI |= {"rope_parameters": {**_LONG_ROPE, "partial_rotary_factor": 0.75}, "initializer_range": 0.04}
_GRANITE = {"model_type": "granite", "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
_LFM2 = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_QWEN_3_5: dict[str, Any] = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
_QWEN_3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
_QWEN_3_5 |= {"rms_norm_eps": 1e-2}  # or its norm of tiny values would overflow fp16's first loss scale
_QWEN_3_MOE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2, **_ALTERNATING}
_ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

_NF4 = {"quantization": "4bit", "quant_type": "nf4"}
_FSDP = {"enable_fsdp": True}
_SEVERAL_PASSES = {"micro_batch_tokens": 128}
_TILES = {"sequence_tiling": True, "micro_batch_tokens": 300}


@dataclass(frozen=True)
class Case:
    name: str
    rows: Rows = (*_SHORT, (200,))
    config: Mapping[str, Any] = field(default_factory=dict)  # where the model differs from a small Llama
    lora: Mapping[str, Any] | None = None  # the same for the adapter; None trains all weights
    flags: Mapping[str, Any] = field(default_factory=dict)
    against: Literal["oracle", "no recomputation", "plain AdamW", "no interruption"] = "oracle"
    allowance: float = 0.0  # added to the tolerance, for a format that rounds by itself
    fills_head: bool = False  # whether rows are added until the head needs several chunks
    unfused: tuple[str, ...] = ()  # modules that the fast path calls in this family, and replaces in Llama
    together: bool = False  # whether the ranks are one job. Otherwise each runs the whole case on its own device

    def goes_by(self, name: str) -> bool:
        return name in (self.name, self.name.partition("/")[0])


def _on_each_device() -> list[Case]:
    sharing, compiling = {"share_prefixes": True}, {"compile": True}
    dropout = Case("", flags={"activation_checkpointing": True}, against="no recomputation")
    wide_head = Case("", [], {"vocab_size": 32003, "num_hidden_layers": 1}, fills_head=True)
    optimizer = Case("", _SHORT[:4], against="plain AdamW")
    experts = Case("", config=_QWEN_3_MOE, unfused=("act_fn",))
    return [
        Case("attention/short_rows", _SHORT),
        Case("attention/rows_over_128", _MEDIUM),
        Case("attention/rows_over_1024", _LONG),
        Case("attention/heads_of_128", [*_MEDIUM[1:], _LONG[0]], _HEADS_OF_128),
        Case("attention/ungrouped_heads", _MEDIUM, {"num_key_value_heads": 4}),
        Case("attention/window", [*_SHORT, (300,)], _WINDOW),
        Case("attention/soft_cap", [*_SHORT, (600,)], _GEMMA_2),
        Case("attention/sinks", _MEDIUM, _GPT_OSS),
        Case("attention/heads_of_512", config=_GEMMA_4, unfused=("q_proj",)),
        Case("prefixes/short", _SHORT_PREFIX, flags=sharing),
        Case("prefixes/long", _LONG_PREFIX, flags=sharing),
        Case("prefixes/branching", _BRANCHES, _HEADS_OF_128, flags=sharing),
        Case("prefixes/window", _BRANCHES, _WINDOW, flags=sharing),
        Case("prefixes/sinks", _LONG_PREFIX, _GPT_OSS, flags=sharing),
        Case("layers/qwen2", config=_ONE_WINDOW),
        Case("layers/qwen3", config={"model_type": "qwen3", **_TIED}),
        Case("layers/gemma3", config=_GEMMA_3),
        Case("layers/phi", config=_PHI),
        Case("layers/granite", config=_GRANITE),
        Case("layers/olmo2", config={"model_type": "olmo2"}, lora={}),
        Case("layers/convolution", _SHORT_PREFIX, _LFM2, flags=sharing),
        Case("layers/linear_attention", config=_QWEN_3_5, unfused=("q_proj",)),
        replace(wide_head, name="layers/head_in_chunks"),
        Case("adapters/lora", lora={}),
        Case("adapters/dora", lora={"use_dora": True}),
        replace(experts, name="experts/all_weights"),
        replace(experts, name="experts/lora", lora=_ON_EXPERTS),
        replace(experts, name="experts/nf4", config=_GPT_OSS, lora=_ON_EXPERTS, flags=_NF4),
        Case("quantised/nf4", lora={}, flags=_NF4),
        Case("quantised/fp4", lora={}, flags={"quantization": "4bit", "quant_type": "fp4"}),
        Case("quantised/double", lora={}, flags={**_NF4, "use_double_quant": True}, allowance=0.03),
        Case("quantised/int8", lora={}, flags={"quantization": "8bit"}),
        replace(dropout, name="recomputation/lora_dropout", lora={"lora_dropout": 0.25}),
        replace(dropout, name="recomputation/dora_dropout", lora={"lora_dropout": 0.25, "use_dora": True}),
        replace(dropout, name="recomputation/attention_dropout", config={"attention_dropout": 0.25}),
        Case("tiles/all_weights", _LONG, flags=_TILES),
        Case("tiles/window", _MEDIUM, _WINDOW, flags=_TILES),
        Case("tiles/sinks", _MEDIUM, _GPT_OSS, flags=_TILES),
        Case("tiles/qlora_offloaded", _LONG, lora={}, flags=_TILES | _NF4 | {"offload_activations": True}),
        Case("offloading/activations", flags={"offload_activations": True}),
        replace(wide_head, name="offloading/embeddings", lora={}, flags={**_NF4, "offload_embeddings": True}),
        replace(optimizer, name="optimizers/adamw"),
        replace(optimizer, name="optimizers/anyprecision", flags={"optimizer": "anyprecision"}, allowance=0.01),
        replace(optimizer, name="optimizers/adamw_8bit", flags={"optimizer": "adamw_8bit"}, allowance=0.03),
        Case("compile/all_weights", flags=compiling),
        Case("compile/lora", lora={}, flags=compiling),
        Case("compile/gemma2", config=_GEMMA_2, flags=compiling),
    ]


def _over_all_ranks(processes: int) -> list[Case]:
    """Each rank gets several micro-batches."""
    rows = [(60 + number % 61, 1 + number // 61) for number in range(0, 7 * (3 * processes + 1), 7)]

    def case(name: str, flags: Mapping[str, Any], **others: Any) -> Case:
        return Case(f"parallel/{name}", rows, flags={**_SEVERAL_PASSES, **flags}, together=True, **others)

    tensor, pipeline = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
    cases = [case("fsdp", _FSDP), case("fsdp_qlora", _FSDP | _NF4, lora={})]
    cases.append(case("fsdp_experts", _FSDP, config=_QWEN_3_MOE, unfused=("act_fn",)))
    if processes > 1:  # without room, FSDP recomputes every layer and reduces after every micro-batch
        cases = [case("ddp", {}), *cases, case("fsdp_lean", _FSDP | {"device_memory": "1MB"})]
    if processes > 1:
        context = {"context_parallel": processes}
        long = case("context_tiles", context | _FSDP | _TILES | {"micro_batch_tokens": 600 // processes}, lora={})
        cases += [case("context", context, config=_ONE_WINDOW), replace(long, rows=_LONG)]
    if not processes % 2:
        cases += [case("tensor", tensor), case("pipeline", pipeline, config=_TIED)]
    if not processes % 4:
        cases += [case("fsdp_tensor", _FSDP | tensor), case("fsdp_pipeline", _FSDP | pipeline)]
        cases.append(case("context_tensor", tensor | {"context_parallel": 2}))
    restored = case("", _FSDP if processes > 1 else {}, against="no interruption")
    return [*cases, replace(restored, name="checkpoint")]


def chosen_cases(processes: int, only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Case]:
    """Those that join the ranks come last, since a process cannot leave its group."""
    cases = _on_each_device() + _over_all_ranks(processes)
    for name in (*only, *skip):
        if not any(case.goes_by(name) for case in cases):
            raise InputError(
                f"This job has no check {name!r}. Give one of these, or the part before its slash: "
                f"{', '.join(case.name for case in cases)}."
            )
    cases = [case for case in cases if (not only or any(map(case.goes_by, only))) and not any(map(case.goes_by, skip))]
    if not cases:
        raise InputError("--skip leaves nothing to check. Name less there, or more in --only.")
    return cases
