"""One timed run of one contender. `benchmarks.speed` starts this in a new process for each."""

import json
import resource
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.flops import matmul_peak
from benchmarks.works import LORA, Job


@dataclass(frozen=True)
class Contender:
    library: str
    attention: str = "sdpa"
    batch: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    # Not a setting of the peer, so a contender with an environment is shown and does not set the bar.
    environment: dict[str, str] = field(default_factory=dict)


def _ours(*disabled: str, **settings: Any) -> Contender:
    return Contender("finetune", options={"compile": False, "disable_optimizations": disabled or None} | settings)


OURS = "finetune"
# Each adds one optimisation to the one before it.
LADDER = {
    "stock-forward": _ours("kept_memory", "small_kernel_cache", fast_path=False),
    "+flat-batches": _ours("kept_memory", "small_kernel_cache", "fused_layers", "fused_loss", share_prefixes=False),
    "+kept_memory": _ours("small_kernel_cache", "fused_layers", "fused_loss", share_prefixes=False),
    "+small_kernel_cache": _ours("fused_layers", "fused_loss", share_prefixes=False),
    "+fused_layers": _ours("last_layer_rows", "fused_loss", share_prefixes=False),
    "+last_layer_rows": _ours("fused_loss", share_prefixes=False),
    "+fused_loss": _ours(share_prefixes=False),
    "+share_prefixes": _ours(),
}
LEAN = {
    "256-tokens": _ours(micro_batch_tokens=256),
    "within-1.9GiB": _ours(device_memory="1.9GiB"),
    "256-tokens-recomputed": _ours(micro_batch_tokens=256, activation_checkpointing=True),
}
# Spelled out, since importing finetune would add to a peer's memory.
_OUR_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "8"}
_OUR_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_THRESHOLD_": str(2**28)}
CONTENDERS = {
    **LADDER,
    OURS: _ours(compile=True),
    **LEAN,
    "trainer-eager": Contender("trainer", "eager"),
    "trainer-sdpa": Contender("trainer", "sdpa"),
    "trl-eager": Contender("trl", "eager"),
    "trl-sdpa": Contender("trl", "sdpa"),
    "trainer-eager-batch2": Contender("trainer", "eager", 2),
    "trainer-eager-batch8": Contender("trainer", "eager", 8),
    "trainer-sdpa-batch8": Contender("trainer", "sdpa", 8),
    "trl-eager-batch8": Contender("trl", "eager", 8),
    "trl-sdpa-padding-free": Contender("trl", "sdpa", 8, {"padding_free": True}),
    "trainer-eager-our-caches": Contender("trainer", "eager", environment=_OUR_CACHES),
    "trainer-eager-our-malloc": Contender("trainer", "eager", environment=_OUR_CACHES | _OUR_MALLOC),
}
USUAL_PEERS = ["trainer-eager", "trainer-sdpa", "trainer-sdpa-batch8", "trl-sdpa", "trl-sdpa-padding-free"]


def run_ours(job: Job, contender: Contender) -> dict[str, float]:
    import finetune

    run = finetune.prepare(**job.settings() | contender.options)
    step_ends: list[float] = []
    run.optimizer.register_step_post_hook(lambda *_: step_ends.append(_now(job, len(step_ends) + 1)))
    metrics = Path(run.train()["output_dir"], "metrics.jsonl").read_text().splitlines()
    timed = [json.loads(line) for line in metrics][job.warmup :]
    return {
        "seconds": step_ends[-1] - step_ends[job.warmup - 1],
        "tokens": sum(step["tokens"] for step in timed),
        "loss": fmean(step["loss"] for step in timed),
        "compile_seconds": run._loop.step.scorer.kernels.seconds_compiling,
    }


def run_peer(job: Job, contender: Contender) -> dict[str, float]:
    import datasets
    import peft
    import torch
    import transformers

    step_ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            step_ends.append(_now(job, len(step_ends) + 1))

    rows = json.loads(job.rows_file.read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    dtype = torch.bfloat16 if job.precision == "bf16" and job.kind.uses_lora else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=dtype, attn_implementation=contender.attention
    )
    batch = min(contender.batch, job.kind.samples_per_step)
    arguments = {
        "output_dir": str(Path(job.scratch, "peer")),
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": job.kind.samples_per_step // batch,
        "gradient_checkpointing": False,
        "max_steps": job.warmup + job.steps,
        "learning_rate": job.settings()["lr"],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0.0,
        "bf16": job.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **contender.options,
    }
    shared = {
        "model": peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
        if job.kind.uses_lora
        else base,
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": tokenizer,
        "callbacks": [Clock()],
    }
    if contender.library == "trl":
        import trl

        trainer = trl.SFTTrainer(args=trl.SFTConfig(max_length=None, **arguments), **shared)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**arguments), data_collator=collator, **shared
        )
    trainer.train()
    return {
        "seconds": step_ends[-1] - step_ends[job.warmup - 1],
        "tokens": sum(len(row["input_ids"]) for row in rows[job.warmup * job.kind.samples_per_step :]),
        "loss": fmean([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][job.warmup :]),
    }


def _now(job: Job, step: int) -> float:
    """Only the two moments that count wait for a GPU."""
    import torch

    if torch.cuda.is_available() and step in (job.warmup, job.warmup + job.steps):
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from the parent's peak
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    chosen, given = CONTENDERS[sys.argv[1]], Job(**json.loads(sys.argv[2]))
    measured = (run_ours if chosen.library == "finetune" else run_peer)(given, chosen) | {"peak_bytes": peak_bytes()}
    print(json.dumps(measured | {"peak_flops": matmul_peak(given.precision)}))
