"""Starting runs as users do, and reading what they leave."""

import json
import subprocess
import sys
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.oracle import trained

LORA = {"use_peft": True, "lora_config": {"r": 4, "lora_dropout": 0.0, "target_modules": "all-linear"}}
METHODS = {"full": {}, "lora": LORA}


def flags(settings, prefix=""):
    arguments = []
    for name, value in settings.items():
        arguments += flags(value, f"{name}.") if isinstance(value, dict) else [f"--{prefix}{name}", str(value)]
    return arguments


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def command(*arguments, **options):
    return python("-m", "finetune", *arguments, **options)


def metrics(folder, key="loss"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def saved_weights(settings):
    """The trained weights of a finished run, as plain transformers and peft load them."""
    if not settings.get("use_peft"):
        return trained(AutoModelForCausalLM.from_pretrained(settings["output_dir"]))
    base = AutoModelForCausalLM.from_pretrained(settings["model_name"])
    return trained(PeftModel.from_pretrained(base, settings["output_dir"], is_trainable=True))


def record_gradients(run):
    """A list that gets the gradients which each optimizer step applies."""
    steps = []
    run.optimizer.register_step_pre_hook(
        lambda *_: steps.append({name: parameter.grad.clone() for name, parameter in trained(run.model).items()})
    )
    return steps


def randomise_adapter(model):
    """B starts at zero, which would leave A without a gradient."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.data.normal_(std=0.02)
