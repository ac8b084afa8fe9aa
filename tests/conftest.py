import functools
import gc
import os

import pytest
import torch

import finetune.commands.train  # noqa: F401
from finetune.weights.quantised import import_bitsandbytes
from tests.support.tiny import brief_rows, demo_rows, save_tiny_model, train_tokenizer, write_jsonl

pytest.register_assert_rewrite(*(f"tests.support.{name}" for name in ("first_step", "oracle", "ranks", "runs")))
import_bitsandbytes()  # before an oracle's peft does, which would reach for the Hub


def pytest_configure():
    """Sums and compiled kernels depend on the number of threads, so every process of a test has the same."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    gc.freeze()  # or the collection before each run would walk all the imports
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test writes into the checkout, and no process that one starts reaches the Hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer):
    """The folder of a tiny random model of the named family."""

    @functools.cache
    def folder_of(family="llama3"):
        return save_tiny_model(family, tokenizer, tmp_path_factory.mktemp(family))

    return folder_of


@pytest.fixture(scope="session")
def data_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "dataset": write_jsonl(folder / "train.jsonl", demo_rows("train")[:11]),
        "eval_dataset": write_jsonl(folder / "eval.jsonl", demo_rows("validation")[:3]),
    }


@pytest.fixture(scope="session")
def brief_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("brief")
    return {
        "dataset": write_jsonl(folder / "train.jsonl", brief_rows("train", 11)),
        "eval_dataset": write_jsonl(folder / "eval.jsonl", brief_rows("validation", 3)),
    }


@pytest.fixture(scope="session")
def base_settings(tiny_model, data_files):
    """Two epochs of three steps, the third short, in fp32."""
    return {
        "model_name": tiny_model(),
        **data_files,
        "batching_strategy": "padding",
        "batch_size_training": 4,
        "context_length": 640,
        "num_epochs": 2,
        "lr": 1e-3,
        "mixed_precision": "no",
        "device": "cpu",
    }


@pytest.fixture
def settings(base_settings):
    return {**base_settings, "output_dir": "out"}


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    if item.get_closest_marker("exhaustive"):
        item.add_marker("long")
