import functools
from types import SimpleNamespace

import pytest

import finetune
from tests.adapters.methods import METHODS, TOKENS, MethodOracle
from tests.export.conftest import export  # noqa: F401
from tests.support.oracle import trained
from tests.support.tiny import demo_rows, write_jsonl
from tests.vision.conftest import vision_settings  # noqa: F401


@pytest.fixture(scope="session")
def short_settings(base_settings, tmp_path_factory):
    """Three steps on short rows that spell the added tokens."""
    call, done = TOKENS
    rows = [
        {"dialogue": f"{row['dialogue'][:40]}{call}", "summary": f"{call} {row['summary'][:30]}{done}"}
        for row in demo_rows("train")[:11]
    ]
    file = write_jsonl(tmp_path_factory.mktemp("tokens") / "rows.jsonl", rows)
    return base_settings | {"dataset": file, "eval_dataset": file, "max_eval_step": 2, "num_epochs": 1}


@pytest.fixture
def settings(short_settings):
    return short_settings | {"output_dir": "out"}


@pytest.fixture(scope="session")
def finished(short_settings, tiny_model, tmp_path_factory):
    """A method's run in one process, beside its oracle's."""

    @functools.cache
    def of(name):
        folder = tmp_path_factory.mktemp(name)
        settings = METHODS[name].settings(short_settings, tiny_model) | {"output_dir": folder / "out", "save_steps": 1}
        run = finetune.prepare(**settings)
        oracle = MethodOracle(METHODS[name], settings, run, folder / "dense")
        run.train()
        lines = oracle.train()
        weights = {name: weight.detach().clone() for name, weight in trained(oracle.model).items()}
        # Files and merges are held against peft with the run's own weights, which two trainings' rounding would blur.
        assert not oracle.model.load_state_dict(trained(run.model), strict=False).unexpected_keys
        return SimpleNamespace(
            settings=settings, folder=folder / "out", run=run, oracle=oracle, lines=lines, weights=weights
        )

    return of
