"""The part of the schema that says how to train, on what hardware, and where the results go."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from finetune.config.answer_settings import BUILT_IN_METRICS, Functions
from finetune.config.section import Bytes, Section, Text, split_commas


def _precision_name(value: Any) -> Any:
    """llama-cookbook's `mixed_precision` is a boolean."""
    spelled = str(value).lower()
    return {"true": "auto", "false": "no"}.get(spelled, spelled)


def _switch_name(value: Any) -> Any:
    spelled = str(value).lower()
    return {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}.get(spelled, spelled)


def _count_or_all(value: Any) -> int | str:
    if str(value).lower() == "all":
        return "all"
    with suppress(ValidationError):
        if not isinstance(value, bool):
            return TypeAdapter(NonNegativeInt).validate_python(value)
    raise ValueError("it should be a whole number of at least 0, or all")


def _as_repository(name: str) -> str:
    if name.lower() in ("true", "false") or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ValueError("it should name a repository, as in owner/name")
    return name


def _enum_member(value: Any) -> Any:
    """llama-cookbook's users write `ShardingStrategy.FULL_SHARD`, or pass that object."""
    return str(value).rpartition(".")[2].upper()


Repository = Annotated[str, AfterValidator(_as_repository)]
Switch = Annotated[Literal["auto", "true", "false"], BeforeValidator(_switch_name)]
Strategy = Annotated[Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"], BeforeValidator(_enum_member)]
CheckpointType = Annotated[Literal["SHARDED_STATE_DICT", "FULL_STATE_DICT"], BeforeValidator(_enum_member)]
MixedPrecision = Annotated[Literal["auto", "bf16", "fp16", "no"], BeforeValidator(_precision_name)]
# Each is a module of finetune.objectives.
ObjectiveName = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto", "distill", "grpo"]
Optimization = Literal[
    "kept_memory", "small_kernel_cache", "fused_layers", "fused_loss", "flash_attention", "grouped_experts"
]
RetiredOptimization = Literal["last_layer_rows"]  # still accepted
Optimizations = Annotated[tuple[Literal[Optimization, RetiredOptimization], ...], BeforeValidator(split_commas)]


class OptimisationSettings(Section):
    """Optimisation"""

    auto: bool = Field(False, description="Choose all that is not given, from the model, the data and the hardware")
    objective: ObjectiveName = Field(
        "sft",
        description="What is learned. sft: the target tokens. dpo, ipo, simpo, orpo: to prefer chosen to rejected "
        "answers. kto: answers labelled good or bad. distill: a teacher's predictions. grpo: to earn --reward",
    )
    beta: float | None = Field(
        None,
        ge=0,
        description="The preference objectives' scale of rewards, or grpo's weight of the divergence from the "
        "reference. Without it: 0.1, but 2 for simpo and 0 for grpo",
    )
    margin: float = Field(0.5, ge=0, description="The lead that simpo asks of the chosen answer's reward")
    reference_model: Text | None = Field(
        None, description="For dpo, ipo, kto and grpo: the model to compare with, if not the one the run starts from"
    )
    teacher_model: Text | None = Field(None, description="For distill: Hub id or folder of the model to learn from")
    teacher_quantization: Literal["4bit", "8bit"] | None = Field(None, description="Hold the teacher in nf4 or int8")
    distill_temperature: float = Field(
        1.0, gt=0, description="Softens both models' predictions before they are compared"
    )
    distill_weight: float = Field(
        1.0, ge=0, le=1, description="The teacher's share of the loss. The rest is the targets' cross-entropy"
    )
    batch_size_training: int = Field(4, ge=1, description="Rows in one batch, for each data-parallel process")
    gradient_accumulation_steps: int = Field(1, ge=1, description="Batches in one optimizer step")
    global_batch_size: int = Field(
        0, ge=0, description="Rows in one optimizer step on any number of processes, in place of the two above"
    )
    num_epochs: int = Field(3, ge=1, description="Passes over the training data")
    max_train_step: int = Field(0, ge=0, description="Stop after this many optimizer steps; 0 means no limit")
    optimizer: Literal["AdamW", "anyprecision", "adamw_8bit"] = Field(
        "AdamW", description="AdamW with moments in the weights' dtype, in bf16, or in 8 bits"
    )
    lr: float = Field(1e-4, ge=0, description="AdamW's peak learning rate")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay, on every trained weight")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="How much of the gradient's running mean a step keeps")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="The same for the mean of its square")
    adam_epsilon: float = Field(1e-8, gt=0, description="Is added to the root of that, before it divides the update")
    lr_scheduler: Literal["step", "cosine", "linear", "constant"] = Field(
        "step", description="How the rate falls: by gamma after each epoch, toward zero, or not at all"
    )
    gamma: float = Field(0.85, gt=0, description="The step schedule's factor")
    warmup_steps: int = Field(0, ge=0, description="Optimizer steps over which the rate rises to its peak")
    warmup_ratio: float = Field(0.0, ge=0, le=1, description="The same, as a share of the run's steps")
    gradient_clipping: bool = Field(False, description="Clip the gradient's global norm")
    gradient_clipping_threshold: float = Field(1.0, gt=0, description="The norm to clip to")
    router_loss_weight: float = Field(
        0.0, ge=0, description="For a mixture of experts: the weight of the loss that evens out the experts' load"
    )
    seed: int = Field(
        42, ge=0, lt=2**63, description="Decides data order, hold-out, adapter weights, dropout and sampling"
    )

    def warmup_of(self, total_steps: int) -> int:
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * total_steps, 6))

    @property
    def reads_pairs(self) -> bool:
        return self.objective in ("dpo", "ipo", "simpo", "orpo")

    @property
    def reads_preferences(self) -> bool:
        return self.reads_pairs or self.objective == "kto"

    @property
    def compares_reference(self) -> bool:
        """On fixed answers, which can be scored before the first step."""
        return self.objective in ("dpo", "ipo", "kto")

    @property
    def reads_prompts(self) -> bool:
        """The model writes the answers that it learns from."""
        return self.objective == "grpo"

    @property
    def has_reference(self) -> bool:
        return self.compares_reference or (self.reads_prompts and bool(self.beta))


class EvaluationSettings(Section):
    """Evaluation"""

    run_validation: bool = Field(True, description="Evaluate before the first step and after each epoch")
    eval_steps: int = Field(0, ge=0, description="Also evaluate every this many optimizer steps")
    val_batch_size: int = Field(1, ge=1, description="The same as batch_size_training, for evaluation")
    max_eval_step: int = Field(0, ge=0, description="Evaluate at most this many batches; 0 means no limit")
    early_stopping_patience: int = Field(
        0, ge=0, description="Stop after this many evaluations in a row without a better one; 0 never stops"
    )
    final_model: Literal["last", "best"] = Field(
        "last", description="The weights of the last step, or of the one with the best evaluation"
    )
    metric: Functions | None = Field(
        None, description=f"Scores for the answers: {', '.join(BUILT_IN_METRICS)} or path.py:function, which is run"
    )
    best_metric: Text | None = Field(
        None, description="The best step is the one with the highest such metric, not the lowest loss, and is final"
    )
    generation_samples: Annotated[int | Literal["all"], PlainValidator(_count_or_all)] = Field(
        0, description="Evaluation rows to answer before and after training. Labels, metrics and objectives bring some"
    )
    max_new_tokens: int = Field(128, ge=1, description="The longest generated answer")

    @property
    def keeps_best(self) -> bool:
        return self.final_model == "best" if "final_model" in self.model_fields_set else bool(self.best_metric)


class HubSettings(Section):
    """Publishing"""

    push_to_hub: Repository | None = Field(None, description="The Hub repository to upload the result and its card to")
    hub_private: bool = Field(True, description="false makes a new repository public, and allows one that is")


class OutputSettings(Section):
    """Output"""

    output_dir: Text | None = Field(None, description="The run's folder. Without it: a new folder under runs/")
    dist_checkpoint_root_folder: Text | None = Field(
        None, description="Without output_dir, the run's folder and its checkpoints go in here"
    )
    dist_checkpoint_folder: Text = Field("fine-tuned", description="The name of the run's folder in there")
    overwrite_output_dir: bool = Field(False, description="Replace the run that output_dir holds")
    save_model: bool = Field(True, description="Save the final model or adapter, and a checkpoint after each epoch")
    logging_steps: int = Field(10, ge=1, description="Optimizer steps between log lines, and between waits for a GPU")

    @property
    def run_folder(self) -> str | None:
        root = self.dist_checkpoint_root_folder
        return self.output_dir or (root and str(Path(root, self.dist_checkpoint_folder)))


class CheckpointSettings(Section):
    """Checkpoints"""

    save_steps: int = Field(0, ge=0, description="Also save a checkpoint every this many optimizer steps")
    keep_checkpoints: int = Field(
        0, ge=0, description="How many to keep, the newest and the best among them; 0 keeps all"
    )
    resume_from_checkpoint: Text | None = Field(
        None, description="A checkpoint, a run's folder, or auto: the newest in output_dir, else a fresh start"
    )


class DistributedSettings(Section):
    """Several processes"""

    enable_fsdp: bool = Field(False, description="Shard the model over the processes, instead of replicating it")
    tensor_parallel: int = Field(1, ge=1, description="Processes that split each layer's matrices between them")
    pipeline_parallel: int = Field(1, ge=1, description="Stages that the layers are split into, each on its processes")
    context_parallel: int = Field(1, ge=1, description="Processes that split each row's tokens between them")
    deepspeed: Text | None = Field(None, description="A DeepSpeed JSON config, to translate into these settings")


class ExecutionSettings(Section):
    """Precision and speed"""

    mixed_precision: MixedPrecision = Field(
        "auto", description="The dtype of computation. auto is bf16 where the hardware has it, and fp16 on other GPUs"
    )
    use_fp16: bool = Field(False, description="The same as --mixed_precision fp16")
    model_dtype: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="The dtype of the model's weights. auto: fp32 if they are trained, else the compute dtype"
    )
    device: Literal["auto", "cuda", "mps", "cpu"] = Field("auto", description="auto takes the first that is present")
    fast_path: bool = Field(True, description="false runs the model's stock forward, one sample at a time")
    micro_batch_tokens: int = Field(
        0, ge=0, description="Tokens that go through the model at once; 0 chooses. Affects memory, not the result"
    )
    activation_checkpointing: Switch = Field(
        "auto", description="Recompute layers in the backward pass. auto: as many as each micro-batch needs to fit"
    )
    sequence_tiling: Switch = Field(
        "auto", description="Take a row beyond --micro_batch_tokens through each layer in tiles. auto: if it has to"
    )
    offload_activations: Switch = Field(
        "auto", description="Recompute layers, and keep their inputs in host memory. auto: if the GPU needs the room"
    )
    offload_embeddings: Switch = Field(
        "auto", description="Keep a frozen embedding and head in host memory. auto: if the GPU needs the room"
    )
    device_memory: Bytes | None = Field(
        None, description="What each process may use, such as 80GB or 24GiB. Without it: what the device has"
    )
    compile: Switch = Field("auto", description="Compile the work between matrix products. auto: if the run repays it")
    share_prefixes: Switch = Field(
        "auto", description="Compute the tokens that samples start with in common once. auto: if that saves 2%"
    )
    disable_optimizations: Optimizations | None = Field(
        None, description=f"Parts of the fast path to leave out: {', '.join(get_args(Optimization))}"
    )


class AutomaticSettings(Section):
    """llama-cookbook flags that are now automatic"""

    num_workers_dataloader: int = Field(1, ge=0, description="Data is tokenized once, before training")
    use_fast_kernels: bool = Field(False, description="The fast path is on by default")
    one_gpu: bool = Field(False, description="Each process uses one device")
    low_cpu_fsdp: bool = Field(False, description="With FSDP, each process reads only its own slices")
    save_optimizer: bool = Field(False, description="Every checkpoint holds the optimizer")
    save_metrics: bool = Field(False, description="Every run writes metrics.jsonl")
    checkpoint_type: CheckpointType = Field(
        "SHARDED_STATE_DICT", description="Checkpoints are sharded, and the final model is whole"
    )


class FsdpSettings(Section):
    """FSDP, with --enable_fsdp"""

    sharding_strategy: Strategy = Field(
        "FULL_SHARD", description="SHARD_GRAD_OP keeps weights gathered until backward. HYBRID_SHARD shards in groups"
    )
    hsdp: bool = Field(False, description="The same as HYBRID_SHARD")
    sharding_group_size: int = Field(
        0, ge=0, description="Processes that share one copy; 0 derives it, or takes a node"
    )
    replica_group_size: int = Field(0, ge=0, description="Copies of the model; 0 derives it")
    reshard_after_forward: Switch = Field(
        "auto", description="Free a layer's gathered weights until backward. auto follows the strategy"
    )
    fsdp_activation_checkpointing: bool = Field(True, description="If given, the same as --activation_checkpointing")
    fsdp_cpu_offload: bool = Field(False, description="Keep weights, gradients and optimizer state in host memory")
    pin_memory: bool = Field(True, description="Pin that memory, where there is a GPU")
    pure_bf16: bool = Field(False, description="The same as --model_dtype bf16, with or without FSDP")
    dcp_path: Text | None = Field(None, description="Take the starting weights from this DCP folder")

    @property
    def strategy(self) -> str:
        return "HYBRID_SHARD" if self.hsdp else self.sharding_strategy

    @property
    def reshards(self) -> bool:
        if self.reshard_after_forward == "auto":
            return self.sharding_strategy != "SHARD_GRAD_OP"
        return self.reshard_after_forward == "true"


class TrackingSettings(Section):
    """Tracking and measuring"""

    use_wandb: bool = Field(False, description="Log to Weights & Biases")
    use_tensorboard: bool = Field(False, description="Write TensorBoard events to tensorboard/ in the run's folder")
    flop_counter: bool = Field(False, description="Report TFLOP/s for each process")
    flop_counter_start: int = Field(3, ge=0, description="Optimizer steps that pass before that is measured")
    use_profiler: bool = Field(False, description="Write a torch profiler trace of three steps, for each process")
    profiler_dir: Text | None = Field(None, description="Where traces go. Without it: profile/ in the run's folder")


class WandbSettings(Section):
    """Weights & Biases, with --use_wandb"""

    project: Text | None = Field(None, description="The project. Without it: wandb's own choice")
    entity: Text | None = Field(None, description="The user or team")
    job_type: Text | None = Field(None, description="The kind of run")
    tags: Annotated[tuple[Text, ...], BeforeValidator(split_commas)] | None = Field(
        None, description="Labels, joined by commas"
    )
    group: Text | None = Field(None, description="The group of runs that this one belongs to")
    notes: Text | None = Field(None, description="A description")
    mode: Literal["auto", "online", "offline", "disabled"] = Field(
        "auto", description="offline writes to wandb/ in the run's folder only. auto is wandb's own setting"
    )
