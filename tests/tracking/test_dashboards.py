import json
import math
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import finetune
from finetune.errors import InputError
from tests.objectives.rollouts import with_rollouts
from tests.support.ranks import Job
from tests.support.runs import metrics, stop_at
from tests.tracking.offline_wandb import keep_offline, logged

AUTO = {"resume_from_checkpoint": "auto"}
WANDB = {"use_wandb": True, "wandb_config.mode": "offline"}


def on_two_ranks(settings):
    """Whether wandb was imported before it was asked for, and after."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_offline(monkeypatch)
        finetune.main(**settings | {"output_dir": "without", "max_train_step": 1})
        before = "wandb" in sys.modules
        stop_at(settings | WANDB, 2)
        finetune.main(**settings | WANDB | AUTO)
        finetune.main(**settings | WANDB | {"resume_from_checkpoint": "out/checkpoint-3", "output_dir": "fork"})
        after = "wandb" in sys.modules
        if after:
            sys.modules["wandb"].teardown()
    return before, after


def test_wandb_runs_on_the_first_rank_and_goes_on_in_the_same_run(settings):
    assert Job(2, on_two_ranks, settings | {"batch_size_training": 2}).results() == [(False, True), (False, False)]
    (stopped, first_rows, first_code), (resumed, later_rows, later_code) = logged("out")
    [(fork, *_)] = logged("fork")
    assert stopped.run_id == resumed.run_id != fork.run_id and (first_code, later_code) == (1, 0)
    assert {item.key: item.value_json for item in resumed.config.update}["lr"] == "0.001"
    rows = first_rows + later_rows
    assert [(row["train/step"], row["train/epoch"], row["train/loss"]) for row in rows if "train/loss" in row] == [
        (line["step"], line["epoch"], line["loss"]) for line in metrics("out")
    ]
    assert [(row["train/step"], row["eval/loss"], row["eval/perplexity"]) for row in rows if "eval/loss" in row] == [
        (line["step"], line["eval_loss"], math.exp(line["eval_loss"])) for line in metrics("out", "eval_loss")
    ]


def fail_each_way(settings):
    import wandb

    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_offline(monkeypatch)
        refused = finetune.main(**settings | WANDB | {"project": "no/slashes", "output_dir": "refused"})
        runs, init = [], wandb.init
        monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
        run = finetune.prepare(**settings | WANDB | {"use_tensorboard": True})
        Path("out").mkdir()
        Path("out/tensorboard").touch()
        run.optimizer.register_step_post_hook(lambda *_: runs[0].finish())
        steps = refused["steps"], run.train()["steps"]
        wandb.teardown()
    return steps


def test_a_failure_at_the_start_or_midway_is_said_once_and_training_goes_on(settings):
    job = Job(1, fail_each_way, settings | {"num_epochs": 1})
    assert job.results() == [(3, 3)]
    assert job.stderr.count("wandb failed, and the run goes on without it") == 2
    assert job.stderr.count("TensorBoard failed") == 1


def curve(folder, tag):
    events = EventAccumulator(f"{folder}/tensorboard", purge_orphaned_data=False).Reload().Scalars(tag)
    return [number for event in events for number in (event.step, event.value)]


def test_tensorboard_shows_each_step_once_after_going_back_and_after_overwriting(settings):
    settings |= {"use_tensorboard": True}
    finetune.main(**settings)
    finetune.main(**settings | {"resume_from_checkpoint": "out/checkpoint-3", "lr": 0.01})
    for tag, key in {"train/loss": "loss", "train/learning_rate": "learning_rate", "eval/loss": "eval_loss"}.items():
        expected = [number for line in metrics("out", key) for number in (line["step"], line[key])]
        assert curve("out", tag) == pytest.approx(expected)
    finetune.main(**settings | {"overwrite_output_dir": True, "use_tensorboard": False, "max_train_step": 1})
    assert not list(Path("out/tensorboard").iterdir())


def test_a_missing_tensorboard_is_refused_before_any_work(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install .*\[tensorboard\]"):
        finetune.prepare(**settings, use_tensorboard=True)


def log_completions(settings):
    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_offline(monkeypatch)
        finetune.main(**settings | WANDB)
        sys.modules["wandb"].teardown()


def test_wandb_gets_each_reward_and_the_completions(settings):
    Job(1, log_completions, with_rollouts(settings) | {"max_train_step": 1}).results()
    [(_, rows, _)], [table] = logged("out"), Path("out").glob("wandb/offline-run-*/files/media/table/**/*.json")
    assert [row["train/rewards/varied"] for row in rows if "train/reward" in row] == [metrics("out")[0]["reward"]]
    best = json.loads(Path("out/completions.jsonl").read_text().splitlines()[0])
    assert best["completion"] in json.loads(table.read_text())["data"][0]
