import json
from pathlib import Path

import pytest

import finetune
from finetune.errors import InputError
from tests.support.runs import LORA, metrics


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_what_a_run_records(settings):
    results = finetune.main(**settings)
    run = json.loads(Path("out/run.json").read_text())
    assert run["format_version"] == 1
    assert {key: run["settings"][key] for key in settings} == settings
    assert len(run["data"]["fingerprint"]) == 64
    assert run["versions"]["torch"] and run["hardware"]["processor"]
    keys = {"step", "epoch", "loss", "learning_rate", "grad_norm", "tokens", "target_tokens", "seconds"}
    assert [set(line) for line in metrics("out")] == [keys] * 6
    assert metrics("out", "eval_loss")[-1] == {"step": 6, "eval_loss": results["eval_loss"]}
    assert json.loads(Path("out/eval_metrics.json").read_text()) == {
        key: results[key] for key in ("eval_loss", "eval_perplexity")
    }


def test_prepare_writes_nothing(settings):
    finetune.prepare(**settings).evaluate()
    assert not list(Path().iterdir())


def test_another_run_is_not_overwritten_unasked(settings):
    prepared_earlier = finetune.prepare(**settings)
    finetune.main(**settings)
    before = contents("out")
    for start in (prepared_earlier.train, lambda: finetune.prepare(**settings)):
        with pytest.raises(InputError, match=r"already holds a run.*--overwrite_output_dir"):
            start()
    Path("bad.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="no column"):
        finetune.main(**settings | {"overwrite_output_dir": True, "dataset": "bad.csv"})
    assert contents("out") == before


def test_overwriting_removes_the_old_run_and_nothing_else(settings):
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    finetune.main(**settings | LORA)
    finetune.main(**settings | {"overwrite_output_dir": True, "max_train_step": 1, "run_validation": False})
    assert not {"adapter_config.json", "adapter_model.safetensors", "eval_metrics.json"} & contents("out").keys()
    assert Path("out/README.md").read_text() == "mine"
    assert len(metrics("out")) == 1


def test_the_base_model_is_never_the_output(settings):
    with pytest.raises(InputError, match="would be lost"):
        finetune.prepare(**settings | {"output_dir": settings["model_name"], "overwrite_output_dir": True})


def test_two_runs_cannot_write_one_folder(settings):
    first, second = (finetune.prepare(**settings | {"overwrite_output_dir": True}) for _ in range(2))

    def intrude(*_):
        with pytest.raises(InputError, match="Another run is writing"):
            second.train()

    first.optimizer.register_step_post_hook(intrude)
    first.train()
    assert len(metrics("out")) == 6


def test_without_output_dir_each_run_gets_a_new_folder(settings):
    runs = [finetune.prepare(**settings | {"output_dir": None, "max_train_step": 1}) for _ in range(2)]
    folders = {Path(run.train()["output_dir"]) for run in runs}
    assert len(folders) == 2
    assert all(folder.parent == Path("runs") and (folder / "model.safetensors").exists() for folder in folders)
