"""One timed run of one contender. `benchmarks.speed` starts this in a new process for each."""

import json
import resource
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

SAMPLES_PER_STEP = 8
LEARNING_RATE = 3e-4
LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}


@dataclass(frozen=True)
class Job:
    model: str
    dataset: str
    warmup: int
    steps: int
    scratch: str

    @property
    def rows_file(self) -> Path:
        return Path(self.scratch, "rows.json")

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Contender:
    library: str
    attention: str = "sdpa"
    batch: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    # Not a setting of the peer, so a contender with an environment is shown and does not set the bar.
    environment: dict[str, str] = field(default_factory=dict)


OURS = "finetune"
CONTENDERS = {
    OURS: Contender("finetune"),
    "trainer-eager": Contender("trainer", "eager"),
    "trainer-sdpa": Contender("trainer", "sdpa"),
    "trl-eager": Contender("trl", "eager"),
    "trl-sdpa": Contender("trl", "sdpa"),
    "trainer-eager-batch2": Contender("trainer", "eager", 2),
    "trainer-eager-batch8": Contender("trainer", "eager", 8),
    "trainer-sdpa-batch8": Contender("trainer", "sdpa", 8),
    "trl-eager-batch8": Contender("trl", "eager", 8),
    "trl-sdpa-padding-free": Contender("trl", "sdpa", 8, {"padding_free": True, "max_length": None}),
    "trainer-eager-our-malloc": Contender(
        "trainer", "eager", environment={"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(2**28)}
    ),
}
USUAL_PEERS = ["trainer-eager", "trainer-sdpa", "trl-eager", "trl-sdpa"]


def our_settings(job: Job) -> dict[str, Any]:
    """The work is spelled out. Every execution setting keeps its default."""
    return {
        "model_name": job.model,
        "dataset": job.dataset,
        "batching_strategy": "padding",
        "batch_size_training": SAMPLES_PER_STEP,
        "max_train_step": job.warmup + job.steps,
        "lr": LEARNING_RATE,
        "lr_scheduler": "constant",
        "mixed_precision": "bf16",
        "use_peft": True,
        "lora_config": LORA,
        "run_validation": False,
        "save_model": False,
        "output_dir": str(Path(job.scratch, OURS)),
        "overwrite_output_dir": True,
    }


def write_rows(job: Job) -> None:
    """Store the samples that finetune will train on, in its order, for the peers."""
    import finetune

    loader = finetune.prepare(**our_settings(job)).train_dataloader
    rows = []
    for index in range(job.warmup + job.steps):
        [batch] = loader.step_batches(index)
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True):
            rows.append({"input_ids": ids[mask].tolist(), "labels": labels[mask].tolist()})
    job.rows_file.write_text(json.dumps(rows))


def run_ours(job: Job) -> dict[str, float]:
    import finetune

    run = finetune.prepare(**our_settings(job))
    step_ends: list[float] = []
    run.optimizer.register_step_post_hook(lambda *_: step_ends.append(_now()))
    metrics = Path(run.train()["output_dir"], "metrics.jsonl").read_text().splitlines()
    timed = [json.loads(line) for line in metrics][job.warmup :]
    return {
        "seconds": step_ends[-1] - step_ends[job.warmup - 1],
        "tokens": sum(step["tokens"] for step in timed),
        "loss": fmean(step["loss"] for step in timed),
    }


def run_peer(job: Job, contender: Contender) -> dict[str, float]:
    import datasets
    import peft
    import torch
    import transformers

    step_ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            step_ends.append(_now())

    rows = json.loads(job.rows_file.read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.bfloat16, attn_implementation=contender.attention
    )
    arguments = {
        "output_dir": str(Path(job.scratch, "peer")),
        "per_device_train_batch_size": contender.batch,
        "gradient_accumulation_steps": SAMPLES_PER_STEP // contender.batch,
        "gradient_checkpointing": False,
        "max_steps": job.warmup + job.steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0.0,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **contender.options,
    }
    shared = {
        "model": peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **LORA)),
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": tokenizer,
        "callbacks": [Clock()],
    }
    if contender.library == "trl":
        import trl

        trainer = trl.SFTTrainer(args=trl.SFTConfig(**arguments), **shared)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**arguments), data_collator=collator, **shared
        )
    trainer.train()
    return {
        "seconds": step_ends[-1] - step_ends[job.warmup - 1],
        "tokens": sum(len(row["input_ids"]) for row in rows[job.warmup * SAMPLES_PER_STEP :]),
        "loss": fmean([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][job.warmup :]),
    }


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_bytes() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from the parent's peak
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    chosen, given = CONTENDERS[sys.argv[1]], Job(**json.loads(sys.argv[2]))
    measured = run_ours(given) if sys.argv[1] == OURS else run_peer(given, chosen)
    print(json.dumps({**measured, "peak_bytes": _peak_bytes()}))
