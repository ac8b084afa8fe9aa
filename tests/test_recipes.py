"""Every bundled config and recipe runs, with a tiny model in place of its own."""

import re
import runpy
import shlex
import sys

import pytest
from torch.distributed.run import get_args_parser

import finetune
from finetune.cli import run_command
from finetune.config.bundled import bundled_configs
from finetune.config.load import load_settings
from tests.support.tiny import ROOT
from tests.vision.models import save_vision_model, write_rows

RECIPES = ROOT / "recipes"
VISION = {"smolvlm-lora": "idefics3", "llama3.2-11b-vision-lora": "mllama"}


@pytest.mark.parametrize("name", bundled_configs())
def test_config(name, tiny_model, data_files, tmp_path):
    tiny = {"model_name": tiny_model(), **data_files, "chat_template": "plain"}
    if name in VISION:
        tiny = {"model_name": save_vision_model(VISION[name], tmp_path / "model"), "dataset": write_rows(tmp_path)}
    assert finetune.main(config=name, **tiny, max_train_step=1, max_new_tokens=2)["steps"] == 1


def test_the_slurm_scripts_flags_are_torchruns_and_ours():
    line = (RECIPES / "multi_node.slurm").read_text().replace("\\\n", "").partition("srun torchrun")[2]
    launch = get_args_parser().parse_args(shlex.split(line))
    words = launch.training_script_args
    assert load_settings({flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}).enable_fsdp


def test_the_custom_dataset(tiny_model, capsys):
    file = RECIPES / "custom_dataset.py"
    command = shlex.split(re.search(r"python -m finetune (.*) recipes/", file.read_text())[1])
    assert run_command(["plan", *command, str(file), "--model_name", tiny_model(), "--show", "1"]) == 0
    assert re.search(r"132 rows read(?s:.*)Who takes part\?\nAnswer:\n\[\[\w+, \w+", capsys.readouterr().out)


def test_the_shapes_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shapes", "--model_name", save_vision_model("idefics3", tmp_path / "model")])
    runpy.run_path(str(RECIPES / "shapes.py"), run_name="__main__")
    before, after = map(float, re.search(r"loss +([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups())
    assert after < before
