"""The two promises: what was written against a release keeps working, and what it stored opens whole.

Each folder beside this file was written by `record.py` at the commit that it is named after.
"""

import json
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.cli import run_command
from finetune.config.load import load_settings
from tests.releases import record
from tests.support.oracle import assert_steps_match, assert_tensors_match
from tests.support.ranks import Job
from tests.support.runs import metrics, record_of, train_each
from tests.support.tiny import ROOT

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "releases").glob("*/interface.json"))
RUNS = [
    pytest.param(path.parents[1], path.parent.name, id=f"{path.parents[1].name}-{path.parent.name}")
    for release in RELEASES
    for path in sorted(release.glob("*/run.json"))
]


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_flags_defaults_configs_and_python_names_stay(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    now = record.interface()
    for kind, released in recorded(release, "interface").items():
        for name, was in released.items():
            assert name in now[kind], f"{kind}: {name}"
            if kind.startswith("flags"):
                assert now[kind][name]["default"] == was["default"], name
                assert set(now[kind][name]["choices"]) >= set(was["choices"]), name
            elif was is not None:  # a function may gain parameters that have defaults
                assert now[kind][name][: len(was)] == was, name
                assert all("=" in each or each.startswith("**") for each in now[kind][name][len(was) :]), name


def test_the_other_spellings_of_flags_stay():
    given = {"train_config.lr": 0.5, "r": 3, "fsdp_config.optimizer": "anyprecision", "num-epochs": 7}
    settings = load_settings(given | {"model_name": "any", "disable_optimizations": "last_layer_rows"})
    assert (settings.lr, settings.lora_config.r, settings.optimizer, settings.num_epochs) == (0.5, 3, "anyprecision", 7)


def assert_ends_alike(resumed, stored):
    assert_steps_match(*([line for line in record_of(folder) if "loss" in line] for folder in (resumed, stored)))
    assert metrics(resumed, "eval_loss")[-1] == pytest.approx(metrics(stored, "eval_loss")[-1], abs=1e-4)
    assert_tensors_match(*(record.weights_in(folder) for folder in (resumed, stored)))


def resuming(name):
    settings = json.loads(Path(name, "run.json").read_text())["settings"]
    return settings | {"resume_from_checkpoint": f"{name}/checkpoint-2", "output_dir": "resumed"}


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_resumes_to_the_same_losses_and_weights(release, name, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    finetune.main(**resuming(name))
    assert_ends_alike("resumed", name)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_sharded_run_also_resumes_on_its_two_processes(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    Job(2, train_each, resuming("fsdp")).results()
    assert_ends_alike("resumed", "fsdp")


@pytest.mark.parametrize("part", ["", "/checkpoint-4"], ids=["final", "checkpoint"])
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_is_evaluated_asked_and_exported_as_it_was(release, name, part, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    now, was = record.uses_of(name + part), recorded(release, "uses")[name]
    assert now.pop("answer") == was.pop("answer")
    assert now.pop("exported") == pytest.approx(was.pop("exported"), abs=1e-4)
    assert now == pytest.approx(was, abs=1e-4)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_is_reported(release, name, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    assert run_command(["report", name]) == 0
    assert f"{metrics(name, 'eval_loss')[-1]['eval_loss']:.4f}" in Path(name, "report.html").read_text()
