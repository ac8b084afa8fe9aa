"""Every bundled config and recipe runs, with a tiny model in place of its own."""

import csv
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from torch.distributed.run import config_from_args, get_args_parser

import finetune
from finetune.cli import run_command
from finetune.config.config_files import bundled_configs
from finetune.config.load import load_settings
from finetune.config.training_settings import ObjectiveName
from tests.objectives.oracles import with_objective
from tests.support.tiny import ROOT
from tests.vision.models import save_vision_model, write_rows

RECIPES = ROOT / "recipes"
NEWER_FLAGS = re.compile("--shutdown[-_]timeout")  # what torchrun has gained since the lowest torch
VISION = {"smolvlm-lora": "idefics3", "llama3.2-11b-vision-lora": "mllama"}


@pytest.mark.parametrize("name", bundled_configs())
def test_config(name, tiny_model, data_files, tmp_path):
    tiny = {"model_name": tiny_model(), **data_files, "chat_template": "plain"}
    if name in VISION:
        tiny = {"model_name": save_vision_model(VISION[name], tmp_path / "model"), "dataset": write_rows(tmp_path)}
    if name in get_args(ObjectiveName):
        tiny = with_objective(tiny, name, teacher=tiny_model())
    assert finetune.main(config=name, **tiny | {"max_new_tokens": 2}, max_train_step=1)["steps"] == 1


def test_the_slurm_script_starts_this_torchrun_with_time_to_save(monkeypatch):
    slurm = 'scontrol() { echo first; }; srun() { printenv TORCH_ELASTIC_SHUTDOWN_TIMEOUT; printf "%s\\n" "$@"; }'
    job = {"SLURM_JOB_NODELIST": "first", "SLURM_NNODES": "4", "SLURM_JOB_ID": "7"}
    script = ["bash", "-c", f'{slurm}; source "$0" rows.jsonl out', RECIPES / "multi_node.slurm"]
    seconds, program, *arguments = subprocess.check_output(script, env=os.environ | job, text=True).splitlines()
    assert program == "torchrun" and not NEWER_FLAGS.search(" ".join(arguments))
    launch = get_args_parser().parse_args(arguments)
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", seconds)
    if torch.__version__ >= "2.13":
        assert config_from_args(launch)[0].shutdown_timeout == 540
    words = launch.training_script_args
    settings = load_settings({flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)})
    assert settings.enable_fsdp and settings.save_steps


def test_every_torchrun_command_that_we_show_parses():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("configs/*.yaml"), *RECIPES.glob("*.py")]
    text = "\n".join(file.read_text() for file in files)
    assert not NEWER_FLAGS.search(text)
    launches = re.findall(r"torchrun ((?:--[\w-]+ (?:\w+ )?)+-m [\w.]+)", text)
    assert len(launches) > 5
    for launch in launches:
        assert get_args_parser().parse_args(launch.replace(" N ", " 2 ").split()).module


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


def test_the_swapped_names_recipe(tiny_model, monkeypatch, capsys):
    rows = [json.loads(line) for line in (ROOT / "data" / "dialogues" / "train.jsonl").read_text().splitlines()]
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("dialogue", "summary"), *((row["dialogue"], row["summary"]) for row in rows[:24])])
    main = finetune.main
    monkeypatch.setattr(finetune, "main", lambda **given: main(**given | {"chat_template": "plain", "lr": 1e-2}))
    monkeypatch.setattr(sys, "argv", ["names", "rows.csv", "rows.csv", "--model_name", tiny_model()])
    swapped = runpy.run_path(str(RECIPES / "swapped_names.py"), run_name="__main__")["with_names_swapped"]
    assert swapped("Ann owes Anna, Annie says.", "Ann: Hi\nAnna: Pay up\nAnnie: Yes") == "Anna owes Ann, Annie says."
    before, after = map(float, re.search(r"eval_loss +([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups())
    assert after < before == 0.693
