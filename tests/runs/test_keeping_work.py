"""No slip deletes what a user made, or leaves a record that is not true."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.cli import run_command
from finetune.commands import evaluate
from finetune.errors import InputError, TrainingError
from finetune.export import formats
from finetune.runs.base_model import BaseRecord
from finetune.runs.checkpoints import Manifest
from finetune.tracking.records import History, StepRecord
from finetune.training.divergence import LossWatch
from tests.support.runs import LORA, metrics, stop_at, weights_file
from tests.support.tiny import ROOT, demo_rows, write_jsonl

AUTO, OVERWRITE = {"resume_from_checkpoint": "auto"}, {"overwrite_output_dir": True}
ONE_STEP = {"max_train_step": 1, "run_validation": False}


def tree(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"mine": 1}')


def run_json(folder="out"):
    return json.loads(Path(folder, "run.json").read_text())


@pytest.mark.parametrize(
    "name",
    ["config.json", "vocab.json", "run.json", "checkpoint-500/trainer_state.json", "tensorboard/events.out.tfevents.1"],
)
@pytest.mark.parametrize("holds_a_run", [False, True])
def test_overwriting_never_deletes_what_no_run_wrote(settings, name, holds_a_run):
    if holds_a_run:
        finetune.main(**settings | LORA | ONE_STEP)
    put(f"out/{name}")
    before = tree()
    with pytest.raises(InputError, match=f"{name.partition('/')[0]}.*never replaced"):
        finetune.main(**settings | OVERWRITE)
    assert tree() == before


def test_an_input_is_never_deleted(settings):
    finetune.main(**settings | LORA | {"max_train_step": 1, "generation_samples": 2, "max_new_tokens": 2})
    Path("link").symlink_to("out")
    before = tree()
    for flags in (
        {"dataset": "out/predictions.jsonl", "response_column": "reference"},
        {"dataset": "out/pred*.jsonl", "response_column": "reference"},
        {"eval_dataset": f"{settings['dataset']},link/predictions.jsonl"},
        {"chat_template": "out/chat_template.jinja"},
        {"from_peft_checkpoint": "link", "use_peft": True},
    ):
        with pytest.raises(InputError, match=f"files of --{next(iter(flags))}, which would be lost"):
            finetune.main(**settings | OVERWRITE | flags)
    assert tree() == before


def test_a_resumed_run_keeps_what_was_put_into_its_folder(settings):
    settings |= LORA | {"keep_checkpoints": 1, "run_validation": False}
    finetune.main(**settings | {"num_epochs": 1})
    put("out/model.safetensors", "out/predictions.jsonl", "out/checkpoint-3/notes.txt", "out/eval_metrics.json")
    finetune.main(**settings | AUTO | {"run_validation": True})
    mine = {name for name, content in tree("out").items() if content == b'{"mine": 1}'}
    assert mine == {
        f"out/{name}"
        for name in ("model.safetensors", "predictions.jsonl", "checkpoint-3/notes.txt", "eval_metrics.json.superseded")
    }


def test_a_released_run_can_be_overwritten(settings):
    shutil.copytree(ROOT / "tests/releases/f7233ea/lora", "out")
    finetune.main(**settings | ONE_STEP | OVERWRITE)
    assert sorted(path.name for path in Path("out").glob("*") if "adapter" in path.name or path.is_dir()) == [
        "checkpoint-1"
    ]


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_a_diverged_step_does_not_evict_the_good_checkpoint(settings, method):
    settings |= method | {"keep_checkpoints": 1, "run_validation": False, "batch_size_training": 11, "num_epochs": 1}
    finetune.main(**settings)
    good = weights_file("out")
    with pytest.raises(TrainingError, match=r"After step 2 the weights .* not saved"):
        finetune.main(**settings | AUTO | {"num_epochs": 2, "lr": 1e10})
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"] and weights_file("out") == good
    assert run_command(["export", "--checkpoint", "out", "--output_dir", "exported"]) == 0
    assert max(each.abs().max() for each in load_file(*Path("exported").glob("*.safetensors")).values()) < 10


@pytest.mark.parametrize("reason", [{"keep_checkpoints": 1}, {"lr": 0.1}], ids=str)
def test_weights_that_give_no_finite_loss_are_not_saved(settings, reason):
    with pytest.raises(TrainingError, match="After step 1"):
        finetune.main(**settings | ONE_STEP | {"lr": 1e38})
    run = finetune.prepare(**settings | LORA | ONE_STEP | OVERWRITE | reason)
    run.optimizer.register_step_post_hook(lambda *_: run.model.get_decoder().norm.weight.data.fill_(torch.nan))
    with pytest.raises(TrainingError, match="give a loss of nan"):
        run.train()
    assert not [*Path("out").glob("*.safetensors"), *Path("out").glob("checkpoint-*")]


def test_infinite_weights_are_not_exported(tiny_model, capsys):
    shutil.copytree(tiny_model(), "model")
    change_weight("model", torch.inf)
    assert run_command(["export", "--checkpoint", "model", "--output_dir", "exported"]) == 1
    assert "is not finite" in capsys.readouterr().err and not Path("exported").exists()


def test_a_loss_that_grows_twentyfold_is_warned_of_and_spares_earlier_checkpoints(settings, capsys):
    settings |= {"keep_checkpoints": 1, "run_validation": False, "batch_size_training": 11}
    finetune.main(**settings)
    assert "twentyfold" not in capsys.readouterr().err
    finetune.main(**settings | AUTO | {"num_epochs": 3, "lr": 30})
    assert capsys.readouterr().err.count("twentyfold") == 1 and Path("out/checkpoint-2").exists()


@pytest.mark.parametrize(
    ("losses", "is_high"),
    [([2, 41], True), ([2, 39], False), ([2, *[0.01] * 10, 1], False), ([2, *[0.1] * 10, 3], True)],
)
def test_what_counts_as_twentyfold(losses, is_high):
    records = [StepRecord(step, 1, loss, 0.0, 1.0, 1, 1, 1.0) for step, loss in enumerate(losses, 1)]
    assert LossWatch(History(records)).is_high == is_high


def change_weight(folder, value=0.5):
    weights = load_file(f"{folder}/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"].view(-1)[7] = value
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


def swap_tokens(folder):
    rules = json.loads(Path(folder, "tokenizer.json").read_text())
    words = rules["model"]["vocab"]
    words["x"], words["z"] = words["z"], words["x"]
    Path(folder, "tokenizer.json").write_text(json.dumps(rules))


@pytest.fixture
def adapted(settings, monkeypatch):
    """A run and its exported adapter, on a base of which the old fingerprint samples as little as of a real one."""
    monkeypatch.setattr("finetune.weights.reading._SAMPLED_BLOCKS", 2)
    Path("models").mkdir()
    settings |= LORA | {"model_name": shutil.copytree(settings["model_name"], "models/base"), "max_train_step": 1}
    finetune.main(**settings)
    assert run_command(["export", "--checkpoint", "out", "--output_dir", "adapter", "--format", "adapter"]) == 0
    return settings


def uses(source, settings):
    yield ["export", "--checkpoint", source, "--output_dir", f"export-of-{Path(source).name}"]
    yield ["evaluate", "--checkpoint", source, "--dataset", settings["eval_dataset"]]
    yield ["generate", "--checkpoint", source, "--prompt", "a", "--max_new_tokens", "1"]


def test_one_changed_weight_of_the_base_is_noticed(adapted, capsys):
    change_weight("models/base")
    for command in (each for source in ("out", "out/checkpoint-1", "adapter") for each in uses(source, adapted)):
        assert run_command(command) == 2 and "differ from those that" in capsys.readouterr().err, command
    for source in ("out", "adapter"):
        with pytest.raises(InputError, match="other files than the weights"):
            finetune.prepare(**adapted | {"from_peft_checkpoint": source, "output_dir": "next"})
    with pytest.raises(InputError, match="weights or config differ"):
        finetune.prepare(**adapted | AUTO)
    other = shutil.copytree("models/base", "other")
    finetune.prepare(**adapted | {"from_peft_checkpoint": "adapter", "output_dir": "next", "model_name": other})
    assert "warning: The adapter in adapter was trained on other files" in capsys.readouterr().err


def test_a_changed_tokenizer_of_the_base_is_noticed(adapted, capsys):
    swap_tokens("models/base")
    for command in (each for source in ("out", "adapter") for each in uses(source, adapted)):
        assert run_command(command) == 0 and "The copy that the run saved is used" in capsys.readouterr().err, command
    for command in uses(shutil.copytree("out/checkpoint-1", "alone/checkpoint-1"), adapted):
        assert run_command(command) == 2 and "as --tokenizer_name" in capsys.readouterr().err, command
    with pytest.raises(InputError, match="other files than the tokenizer"):
        finetune.prepare(**adapted | {"from_peft_checkpoint": "adapter", "output_dir": "next"})


def test_a_base_that_has_moved_is_named(adapted, capsys):
    shutil.move("models", "elsewhere")
    for command in (each for source in ("out", "out/checkpoint-1", "adapter") for each in uses(source, adapted)):
        assert run_command(command) == 2
        assert f"{Path('models/base').absolute()}, which is missing. If it has moved, say where with --model_name" in (
            capsys.readouterr().err
        )
        assert run_command([*command, "--model_name", "elsewhere/base"]) == 0
        assert "warning" not in capsys.readouterr().err


def test_the_first_format_of_the_base_record_is_read_whole():
    folder = ROOT / "tests" / "fixtures" / "base-record-1"
    assert BaseRecord.beside(folder).model_dump(mode="json") == json.loads((folder / "base_model.json").read_text())


@pytest.mark.parametrize(
    ("dataset", "folder"), [("dat", "dat/run"), ("dat", "dat"), ("dat/**/*.json*", "dat/runs/first"), (".", "out")]
)
def test_a_runs_files_are_not_data(settings, dataset, folder, capsys):
    Path("dat").mkdir()
    write_jsonl("dat/rows.jsonl", demo_rows("train")[:5])
    settings |= {"dataset": dataset, "output_dir": folder, "generation_samples": 1, "max_new_tokens": 1}
    finetune.main(**settings | {"num_epochs": 1})
    assert run_command(["export", "--checkpoint", folder, "--output_dir", "dat/merged"]) == 0
    assert run_command(["evaluate", "--checkpoint", folder, "--output_dir", "dat/scores"]) == 0
    assert finetune.main(**settings | AUTO)["steps"] == 4 and "not read" in capsys.readouterr().err


def test_the_record_keeps_what_trained_each_step(settings, capsys):
    finetune.main(**settings | {"num_epochs": 1})
    before = run_json()
    finetune.main(**settings | AUTO | {"num_epochs": 1, "lr": 1e-2, "micro_batch_tokens": 99, "generation_samples": 1})
    assert "no effect that --lr is 0.01" in capsys.readouterr().err
    assert (run_json()["settings"]["lr"], run_json()["execution"]) == (1e-3, before["execution"])
    assert run_json()["settings"]["generation_samples"] == 1 and "--lr 0.01" not in Path("out/report.html").read_text()
    for _ in range(2):
        finetune.main(**settings | AUTO | {"lr": 1e-2})
        assert run_json()["earlier_settings"] == [{"until_step": 3, "settings": {"lr": 1e-3, "num_epochs": 1}}]
    assert "Up to step 3" in Path("out/report.html").read_text()


def test_scores_that_cannot_be_written_are_printed(settings, capsys, monkeypatch):
    loss = finetune.main(**settings | {"max_train_step": 1})["eval_loss"]
    monkeypatch.setattr(evaluate, "write_durably", lambda _, text: Path("/dev/full").write_text(text))
    capsys.readouterr()
    assert run_command(["evaluate", "--checkpoint", "out", "--json"]) == 1
    shown = capsys.readouterr()
    assert (
        json.loads(shown.out)["eval_loss"] == pytest.approx(loss, abs=1e-4) and not json.loads(shown.out)["predictions"]
    )
    assert "No space left" in shown.err


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_that_is_stopped_or_killed_can_be_repeated(tiny_model, monkeypatch, exists):
    command = ["export", "--checkpoint", tiny_model(), "--output_dir", "exported"]
    if exists:
        Path("exported").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(formats, "write_model", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
        assert run_command(command) == 1
    assert not tree()
    killed = (
        "import os, sys, pathlib, runpy; f = runpy.run_path(sys.argv[1])['staging_in'](pathlib.Path(sys.argv[2]))\n"
    )
    killed += "(f.__enter__() / 'part').touch(); os._exit(1)"
    subprocess.run([sys.executable, "-c", killed, ROOT / "finetune/files.py", "exported" if exists else "."])
    assert len(tree()) == 1
    assert run_command(command) == 0 and not any(".saving" in name for name in tree())


@pytest.mark.parametrize("style", ["whole", "concat"])
def test_a_limited_evaluation_scores_the_same_fair_draw_in_both_commands(settings, capsys, style):
    rows = [{"prompt": "a " * n, "completion": "b " * (n % 7 + 1)} for n in range(1, 61)]
    settings |= {
        "eval_dataset": write_jsonl("rows.jsonl", rows),
        "batching_strategy": "packing",
        "packing_style": style,
    }
    run = finetune.prepare(
        **settings | {"max_train_step": 1, "max_eval_step": 1, "val_batch_size": 2, "context_length": 400}
    )
    scored, whole = run._evaluator.answering.rows.samples.lengths, run.eval_dataloader.dataset.lengths
    assert 600 < scored.sum() <= 800 and scored.mean() == pytest.approx(whole.mean(), rel=0.25)
    trained = run.train()
    capsys.readouterr()
    assert run_command(["evaluate", "--checkpoint", "out", "--max_eval_step", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["samples"] == len(scored)
    assert style == "concat" or results["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)


def test_awkward_values_survive_the_printed_command(settings):
    settings |= {"prompt_template": "--- {dialogue}\n'$x': ", "add_tokens": ["a,b", " c"], "output_dir": "-h"}
    finetune.main(**settings | {"output_dir": "unbroken"})
    program, *words = shlex.split(stop_at(settings, 2).partition("To go on:")[2])
    assert shutil.which(program) and run_command(words[2:]) == 0
    assert weights_file("-h") == weights_file("unbroken") and len(metrics("-h")) == 6


@pytest.mark.parametrize("given", [{"ignore_columns": "history"}, {"prompt_column": "dialogue"}], ids=str)
def test_a_released_run_goes_on_reading_its_rows_as_it_did(settings, capsys, given):
    """These flags make the first release's samples, and are then taken out of the run's record."""
    rows = [
        {"dialogue": f"Talk {n}", "summary1": "Gist", "history": [["a", "b"]] * ("ignore_columns" in given)}
        for n in range(6)
    ]
    settings |= {"dataset": write_jsonl("rows.jsonl", rows), "eval_dataset": None, "response_column": "summary1"}
    finetune.main(**settings | given | {"output_dir": "unbroken"})
    stop_at(settings | given, 1)
    manifest = Manifest.read(Path("out/checkpoint-1"))
    for name in ("ignore_columns", "prompt_column"):
        del manifest.run["settings"][name]
    Path("out/checkpoint-1/checkpoint.json").write_text(manifest.to_json())
    assert run_command(["evaluate", "--checkpoint", "out"]) == 0
    stop_at(settings | AUTO, 1)
    finetune.main(**settings | AUTO)
    assert weights_file("out") == weights_file("unbroken")
