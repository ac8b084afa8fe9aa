"""Steps of GRPO with LoRA, in finetune and in TRL without vLLM, with sampling and the update timed apart.

    python -m benchmarks.grpo --dataset samsum.csv [--peers all]

A prompt is 300 tokens of SAMSum's text, and gets 8 completions of up to 64. Their rewards always differ, so no group is
skipped. The first step is not timed. Each run is a process of its own, and the contenders take turns. It uses a GPU if
there is one. Exits with 1 if the bar is missed.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.contenders import OURS, peak_bytes
from benchmarks.works import LORA, SMOLLM, count, dtype_of, fastest_precision

SPEED_BAR = 2.0
PROMPT_TOKENS, NEW_TOKENS, GENERATIONS, LEARNING_RATE = 300, 64, 8, 1e-5
# The attention, and the sequences in a micro-batch of the update.
PEERS = {f"trl-{attention}-{batch}": (attention, batch) for attention in ("sdpa", "eager") for batch in (1, 2, 8)}


class Clock:
    def __init__(self) -> None:
        self.sampling: list[float] = []
        self.ends: list[float] = []
        self.lengths: list[int] = []

    def now(self) -> float:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def timing(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*given: Any, **keywords: Any) -> Any:
            started, result = self.now(), sample(*given, **keywords)
            self.sampling.append(self.now() - started)
            return result

        return timed

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.lengths += map(len, completion_ids) if self.ends else ()
        return [float(at**2) for at in range(len(completion_ids))]

    def results(self) -> dict[str, float]:
        step, sampling = (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1), fmean(self.sampling[1:])
        times = {"step": step, "sampling": sampling, "update": step - sampling}
        return times | {"length": fmean(self.lengths), "peak_bytes": peak_bytes()}


def prompts_of(dataset: str, rows: int) -> list[dict[str, str]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    with Path(dataset).open(encoding="utf-8", newline="") as file:
        text = "\n".join(row["dialogue"] for row in csv.DictReader(file))
    tokens = tokenizer.encode(text[: 20 * rows * PROMPT_TOKENS], add_special_tokens=False, verbose=False)
    return [{"prompt": tokenizer.decode(tokens[row * PROMPT_TOKENS :][:PROMPT_TOKENS])} for row in range(rows)]


def run_ours(rows: list[dict[str, str]], prompts: int, precision: str, clock: Clock, scratch: str) -> None:
    import finetune
    from finetune.generation.generator import Generator

    Generator.complete = clock.timing(Generator.complete)
    run = finetune.prepare(
        **{"model_name": SMOLLM, "dataset": rows, "objective": "grpo", "reward": clock.reward},
        **{"use_peft": True, "lora_config": LORA, "lr": LEARNING_RATE, "lr_scheduler": "constant"},
        **{"batch_size_training": prompts, "num_generations": GENERATIONS, "max_new_tokens": NEW_TOKENS},
        **{"mixed_precision": precision, "num_epochs": 1, "run_validation": False, "save_model": False},
        **{"output_dir": f"{scratch}/out", "cache_dir": scratch},
    )
    run.optimizer.register_step_post_hook(lambda *_: clock.ends.append(clock.now()))
    run.train()


def run_peer(name: str, rows: list[dict[str, str]], prompts: int, precision: str, clock: Clock, scratch: str) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Ends(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.ends.append(clock.now())

    attention, batch = PEERS[name]
    options = {"dtype": dtype_of(precision), "attn_implementation": attention, "use_kernels": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.pad_token = tokenizer.eos_token
    config = trl.GRPOConfig(
        **{"per_device_train_batch_size": batch, "gradient_accumulation_steps": prompts * GENERATIONS // batch},
        **{"num_generations": GENERATIONS, "max_completion_length": NEW_TOKENS, "num_train_epochs": 1},
        **{"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"},
        **{"max_grad_norm": 0.0, "gradient_checkpointing": False, "beta": 0.0, "loss_type": "dapo"},
        **{"bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": not torch.cuda.is_available()},
        **{"output_dir": scratch, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options),
        clock.reward,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **LORA),
        callbacks=[Ends()],
    )
    trainer._generate = clock.timing(trainer._generate)
    trainer.train()


def measure(name: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.grpo", *sys.argv[1:], "--task", name]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
    return dict(json.loads(finished.stdout.splitlines()[-1]))


def meets_bar(results: dict[str, list[dict[str, float]]]) -> bool:
    """Prints each contender against the fastest peer, as the median of the rounds' ratios."""

    def speeds(name: str, over: str) -> list[float]:
        return [slow["step"] / fast["step"] for slow, fast in zip(results[over], results[name], strict=True)]

    fastest = min(results.keys() & PEERS, key=lambda name: median(speeds(OURS, name)))
    print(
        "| Contender | Step | Sampling | Update | Speed (range) | Completion tokens | Peak GiB |\n" + "|---" * 7 + "|"
    )
    for name, rounds in results.items():
        own, ratios = {key: median(run[key] for run in rounds) for key in rounds[0]}, speeds(name, fastest)
        times = " | ".join(f"{own[key]:.1f}" for key in ("step", "sampling", "update"))
        speed = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {times} | {speed} | {own['length']:.0f} | {own['peak_bytes'] / 2**30:.2f} |")
    return median(speeds(OURS, fastest)) >= SPEED_BAR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", required=True, help="a CSV file of SAMSum rows")
    parser.add_argument("--prompts", type=count, default=2, help="in a step")
    parser.add_argument("--steps", type=count, default=2, help="that are timed")
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--precision", choices=["bf16", "fp16", "no"], help="by default, bf16 where there is that")
    parser.add_argument("--peers", nargs="+", default=["trl-sdpa-8"], choices=[*PEERS, "all"])
    parser.add_argument("--task", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if name := arguments.task:
        rows, clock = prompts_of(arguments.dataset, arguments.prompts * (arguments.steps + 1)), Clock()
        with tempfile.TemporaryDirectory() as scratch:
            job = rows, arguments.prompts, arguments.precision or fastest_precision(), clock, scratch
            run_ours(*job) if name == OURS else run_peer(name, *job)
        print(json.dumps(clock.results()))
        return
    names = [OURS, *(PEERS if "all" in arguments.peers else arguments.peers)]
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for number in range(arguments.rounds):
        for name in names if number % 2 == 0 else reversed(names):
            results[name].append(measure(name))
            print(f"round {number + 1}: {name}: {results[name][-1]['step']:.1f} s a step", file=sys.stderr)
    sys.exit(not meets_bar(results))


if __name__ == "__main__":
    main()
