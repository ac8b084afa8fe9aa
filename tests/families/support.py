import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch import nn

import finetune
from finetune.commands.export import export_run
from finetune.config.verb_settings import ExportSettings
from finetune.weights.gather import Gatherer, default_world
from finetune.weights.reading import assign
from tests.adapters.methods import dequantised
from tests.support.oracle import plain_model, trained
from tests.support.ranks import Job
from tests.support.tiny import FAMILIES, MULTIMODAL, NEWER_FAMILIES

EVERY_FAMILY = [*NEWER_FAMILIES, *MULTIMODAL]
SPLITTING_TOKENS = [*FAMILIES, *(each for each in EVERY_FAMILY if not each.startswith(("gemma4", "qwen3_5", "lfm2")))]
WITH_EXPERTS = ["qwen3_moe", "mixtral", "gpt_oss", "gemma4_moe"]
PACKED = {"batching_strategy": "packing", "batch_size_training": 2, "run_validation": False, "save_model": False}
PROBE = torch.arange(100, 180)[None]


def exhaustive_but(quick, families=EVERY_FAMILY):
    return [pytest.param(family, marks=[pytest.mark.exhaustive] * (family not in quick)) for family in families]


def export(checkpoint, output_dir="exported", **settings):
    export_run(ExportSettings(checkpoint=str(checkpoint), output_dir=output_dir, **settings))
    return output_dir


def save_dequantised(settings, folder="dense"):
    """The base model as QLoRA should see it: the language model's linear layers and experts, but no router."""
    model = plain_model(settings["model_name"])
    for name, layer in model.get_decoder().named_modules():
        if isinstance(layer, nn.Linear) and "router" not in name:
            layer.weight.data.copy_(dequantised(layer.weight.data, settings))
        for stack in (layer.gate_up_proj, layer.down_proj) if name.endswith("experts") else ():
            stack.data.copy_(dequantised(stack.data.flatten(0, 1), settings).view_as(stack))
    shutil.copytree(settings["model_name"], folder)
    model.save_pretrained(folder)
    return str(folder)


def plainly_loaded(folder, base):
    if Path(folder, "adapter_config.json").exists():
        return PeftModel.from_pretrained(plain_model(base), folder)
    return plain_model(folder)


@torch.no_grad()
def assert_same_logits(model, right):
    found, wanted = (each.eval()(input_ids=PROBE, use_cache=False).logits for each in (model, right))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def on_two_ranks(runs):
    return on_ranks(2, runs)


def on_ranks(ranks, runs):
    """Each step's whole gradients, of runs given by their settings and their adapter's start; and what was said."""
    # Tensors would each cross to another process as an open file.
    job = Job(ranks, _gradients, [(own, {name: each.numpy() for name, each in start.items()}) for own, start in runs])
    return [{name: torch.from_numpy(each) for name, each in step.items()} for step in job.results()[0]], job.stderr


def _gradients(runs):
    results = []
    for settings, start in runs:
        run = finetune.prepare(**settings)
        weights = trained(run.model)
        for name, whole in start.items():
            assign(weights[name], torch.from_numpy(whole))

        def record(*_, weights=weights):
            plan = Gatherer({name: weight.grad for name, weight in weights.items()}, default_world()).plan
            results.append({name: lazy.make().numpy() for name, lazy in plan.items()})

        run.optimizer.register_step_pre_hook(record)
        run.train()
        run.generate("A: hi", 2)
    return results
