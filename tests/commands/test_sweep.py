"""A sweep beside separate runs."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import finetune
from finetune.cli import run_command
from finetune.commands import plan, trainable
from finetune.tracking.folder import RunFolder
from tests.objectives.test_commands import printed
from tests.support.ranks import Job, run_cli
from tests.support.runs import LORA, flags, metrics, weights_file
from tests.support.tiny import ROOT, write_jsonl

RATES = [1e-5, 1e-2, 1e-4, 1e-3]


@pytest.fixture
def swept(settings, brief_files):
    return {name: value for name, value in (settings | brief_files | LORA).items() if name != "lr"} | {"num_epochs": 3}


def command(settings, **grid):
    return ["sweep", *flags(settings), "--grid", json.dumps(grid)]


def state_of(folder="out"):
    return json.loads(Path(folder, "sweep.json").read_text())


def count_calls(monkeypatch, module, name):
    calls, own = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(1) or own(*given))
    return calls


def test_it_loads_once_stops_the_worse_and_ends_with_the_winners_own_bits(swept, monkeypatch, capsys):
    counts = [
        count_calls(monkeypatch, *each)
        for each in ((plan, "load_splits"), (trainable, "load_model"), (trainable, "build_model"))
    ]
    shown, state = printed(capsys, *command(swept, lr=RATES)), state_of()
    assert list(map(len, counts)) == [1, 1, 1] and "(best)" in shown and shown.count("(stopped early)") == 3
    assert [(trial["settings"], trial["steps"]) for trial in state["trials"]] == [
        ({"lr": rate}, steps) for rate, steps in zip(RATES, (2, 9, 2, 4), strict=True)
    ]
    apart = [finetune.main(**swept | {"lr": rate, "output_dir": str(rate)})["eval_loss"] for rate in RATES]
    assert state["best"] == "out/trial-2" and state["trials"][1]["eval_loss"] == min(apart)
    assert weights_file(state["best"]) == weights_file("0.01")
    for trial, rate in zip(state["trials"], RATES, strict=True):
        own, alone = ([line["loss"] for line in metrics(folder)] for folder in (trial["folder"], str(rate)))
        assert own == alone[: trial["steps"]]
    assert all(f"trial-{number}" in Path("out/report.html").read_text() for number in range(1, 5))
    evaluated = json.loads(printed(capsys, "evaluate", "--checkpoint", "out", "--json", "--compare", "false"))
    assert evaluated["eval_loss"] == pytest.approx(min(apart), abs=1e-5)


def test_adapters_of_other_ranks_share_the_base_and_a_failure_ends_only_its_trial(swept, monkeypatch, capsys):
    loads = count_calls(monkeypatch, trainable, "load_model")
    swept |= {"num_epochs": 1, "lora_config": {"lora_dropout": 0.1}}
    printed(capsys, *command(swept, lr=[1e30, 1e-2], lora_r=[2, 4]), "--prune", "false")
    trials = state_of()["trials"]
    assert [trial["state"] for trial in trials] == ["failed", "finished"] * 2 and len(loads) == 1
    for trial in trials[1::2]:
        finetune.main(**swept | trial["settings"] | {"output_dir": "alone", "overwrite_output_dir": True})
        assert weights_file(trial["folder"]) == weights_file("alone")


def test_a_pause_does_not_change_a_trial_even_if_it_is_interrupted(swept, monkeypatch, capsys):
    swept |= {"final_model": "best", "early_stopping_patience": 1}
    record, arguments = RunFolder.record, command(swept, lr=[0.05, 1e-6])
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "record", lambda *given: record(*given) or interrupt_at(given[1], 2))
        assert run_command(arguments) == 1
    printed(capsys, *arguments)
    finetune.main(**swept | {"lr": 0.05, "output_dir": "alone"})
    own, alone = (Path(folder, "metrics.jsonl").read_text().count("eval_loss") for folder in ("out/trial-1", "alone"))
    assert own == alone and weights_file(state_of()["best"]) == weights_file("alone")


def interrupt_at(line, step):
    if line.step == step and hasattr(line, "loss"):
        signal.raise_signal(signal.SIGINT)


def test_it_warns_of_losses_over_other_tokens(swept, capsys):
    rows = [{"prompt": f"Q{n}: ", "short": "a", "long": "a b c"} for n in range(4)]
    swept |= dict.fromkeys(("dataset", "eval_dataset"), write_jsonl("rows.jsonl", rows)) | {"max_train_step": 1}
    assert run_command(command(swept, response_column=["short", "long"])) == 0
    assert capsys.readouterr().err.count("has other target tokens") == 1


def test_its_folder_stands_for_the_best_and_refuses_other_inputs(swept, capsys):
    swept |= {"max_train_step": 1, "eval_dataset": shutil.copy(swept["eval_dataset"], "held.jsonl")}
    printed(capsys, *(arguments := command(swept, lr=[1e-6, 1e-2])))
    run = finetune.prepare(**swept | {"from_peft_checkpoint": "out", "output_dir": "next"})
    assert run.evaluate()["eval_loss"] == pytest.approx(state_of()["trials"][1]["eval_loss"], abs=1e-6)
    assert "trial-2" in Path(printed(capsys, "report", "out", "--output", "again.html").strip()).read_text()
    assert run_command([*arguments, "--max_eval_step", "1"]) == 2 and "--max_eval_step" in capsys.readouterr().err
    Path("held.jsonl").write_text(Path("held.jsonl").read_text().split("\n", 1)[1])
    assert run_command(arguments) == 2 and "have changed since" in capsys.readouterr().err


def sweep_until_killed(arguments):
    record = RunFolder.record

    def dying(folder, line):
        record(folder, line)
        if line.step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    RunFolder.record = dying
    run_cli(*arguments)


def test_it_goes_on_after_a_kill_and_on_two_processes(swept, tmp_path, capsys):
    swept |= {"use_peft": False, "global_batch_size": 4}
    printed(capsys, *command(swept | {"output_dir": "whole"}, lr=RATES))
    arguments = command(swept | {"output_dir": tmp_path / "out"}, lr=RATES)
    assert Job(1, sweep_until_killed, arguments).exit_codes() == [-signal.SIGKILL]
    first = Path("out/trial-1/run.json").read_text()
    assert run_command(["generate", "--checkpoint", "out", "--prompt", "Hi"]) == 2
    assert run_command([*arguments, "--seed", "1"]) == 2 and "another --seed" in capsys.readouterr().err
    shutil.copytree("out", "two")
    printed(capsys, *arguments)
    assert weights_file(state_of()["best"]) == weights_file(state_of("whole")["best"])
    assert Path("out/trial-1/run.json").read_text() == first
    Job(2, run_cli, *command(swept | {"output_dir": tmp_path / "two", "enable_fsdp": True}, lr=RATES)).results()
    losses = [[trial["eval_loss"] for trial in state_of(folder)["trials"]] for folder in ("two", "whole")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_stored_sweep_still_opens(tmp_path, capsys):
    fixtures = ROOT / "tests" / "fixtures"
    shutil.copytree(fixtures / "format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree("run", "sweep/trial-1")
    shutil.copy(fixtures / "sweep-1.json", "sweep/sweep.json")
    assert "(best)" in printed(
        capsys, "sweep", "--config", "config.yaml", "--output_dir", "sweep", "--grid", '{"gamma": [0.85]}'
    )
    assert state_of("sweep")["trials"][0]["eval_loss"] == pytest.approx(
        float(Path("eval_loss.txt").read_text()), abs=1e-4
    )


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"lr": 1}, "has no list of values"),
        ({}, "is empty"),
        ({"lr": [1e-3, -1]}, "--lr cannot be -1"),
        ({"speed": [1]}, "no setting --speed"),
        ({"objective": ["sft"]}, "Compare by --best_metric"),
        ({"save_steps": [1, 2]}, "the same in all trials"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(swept, grid, message, capsys):
    assert run_command(command(swept, **grid)) == 2 and message in capsys.readouterr().err
    assert not Path("out").exists()
