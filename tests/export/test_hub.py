"""--revision and --push_to_hub, with the real client and a stand-in for the Hub."""

import json
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import finetune
from finetune.cli import run_command
from finetune.errors import InputError
from tests.support.hub import running_hub
from tests.support.runs import LORA, flags, record_of, stop_at, weights_file


@pytest.fixture(scope="module")
def on_the_hub(tmp_path_factory):
    """Calls a function in a process whose client knows only the stand-in. The client reads its address on import."""
    home = tmp_path_factory.mktemp("hub")
    with running_hub() as hub, pytest.MonkeyPatch.context() as patch:
        environment = {"HF_ENDPOINT": hub.address, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": 0}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1}).items():
            patch.setenv(name, str(value))
        patch.syspath_prepend(Path(__file__).parents[2])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(int).result()

            def call(function, *given, token="hf_write"):
                return pool.submit(inside, Path.cwd(), token, function, *given).result(timeout=200)

            yield hub, call


def inside(folder, token, function, *given):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HF_TOKEN", token)
        return function(*given)


def train(settings):
    return dict(finetune.main(**settings))


def evaluate(folder):
    return finetune.load(folder).evaluate(compare=True)


def test_a_run_keeps_the_commit_that_it_began_with(on_the_hub, settings, tiny_model):
    (hub, call), settings = on_the_hub, settings | LORA | {"num_epochs": 1}
    first = hub.commit("them/base", tiny_model())
    local = train(settings | {"output_dir": "local"})
    settings["model_name"] = "them/base"
    call(stop_at, settings, 1)
    hub.commit("them/base", tiny_model("qwen3"))
    hub.branches["them/base", "v1"] = first
    call(train, settings | {"resume_from_checkpoint": "auto"})
    call(train, settings | {"revision": "v1", "output_dir": "tagged"})
    assert record_of("out") == record_of("tagged") == record_of("local")
    assert json.loads(Path("tagged/run.json").read_text())["settings"]["revision"] == first
    assert call(train, settings | {"output_dir": "moved"})["eval_loss"] != local["eval_loss"]
    assert call(evaluate, "out")["base"]["eval_loss"] == pytest.approx(local["before"]["eval_loss"], abs=1e-5)
    exports = {"out": "a", "out/checkpoint-3": "b", "local": "c"}
    assert not any(
        call(run_command, ["export", "--checkpoint", run, "--output_dir", to]) for run, to in exports.items()
    )
    assert weights_file("a") == weights_file("b") == weights_file("c") and first in Path("a/README.md").read_text()
    with pytest.raises(InputError, match="no such branch, tag or commit"):
        call(train, settings | {"revision": "v2", "output_dir": "never"})


def test_the_result_is_published_privately_and_a_failure_loses_nothing(on_the_hub, settings):
    (hub, call), settings = on_the_hub, settings | LORA | {"max_train_step": 1, "generation_samples": 1}
    hub.is_private["me/open"] = False
    for token, name, message in (
        ("", "tuned", "there is none"),
        ("hf_wrong", "tuned", "Cannot publish"),
        ("hf_read", "tuned", "may only read"),
        ("hf_write", "them/tuned", "Cannot publish to them/tuned"),
        ("hf_write", "open", "is public"),
    ):
        with pytest.raises(InputError, match=message):
            call(train, settings | {"push_to_hub": name}, token=token)
        assert not Path("out").exists()

    assert (
        call(train, settings | {"push_to_hub": "tuned"})["hub_url"].endswith("/me/tuned") and hub.is_private["me/tuned"]
    )
    files = hub.commits[hub.branches["me/tuned", "main"]]
    assert files["adapter_model.safetensors"] == weights_file("out") and b"LoRA of rank 4" in files["README.md"]
    assert "tokenizer.json" in files and files.keys().isdisjoint({"predictions.jsonl", "run.json", "report.html"})

    hub.refuses_commits, failing = True, settings | {"push_to_hub": "me/open", "hub_private": False}
    assert call(run_command, flags(failing | {"output_dir": "by_command"})) == 1
    results = call(train, failing | {"output_dir": "kept"})
    assert weights_file("kept") == weights_file("out") and ("me/open", "main") not in hub.branches
    hub.refuses_commits = False
    assert call(run_command, shlex.split(results["upload_error"].splitlines()[-1])[1:]) == 0
    assert hub.commits[hub.branches["me/open", "main"]]["adapter_model.safetensors"] == weights_file("out")

    assert call(run_command, ["export", "--checkpoint", "out", "--output_dir", "whole", "--push_to_hub", "tuned"]) == 0
    assert "config.json" in hub.files("me/tuned") and not any("adapter" in name for name in hub.files("me/tuned"))


def test_a_published_adapter_keeps_its_rope_scaling(on_the_hub, settings):
    (_, call), settings = on_the_hub, settings | {"use_peft": True, "max_train_step": 1, "generation_samples": 0}
    call(train, settings | {"rope_scaling": 2, "push_to_hub": "me/long"})
    call(train, settings | {"from_peft_checkpoint": "me/long", "output_dir": "further"})
    assert json.loads(Path("further/base_model.json").read_text())["rope_scaling"] == 2


def answer(checkpoint):
    return finetune.load(checkpoint, mixed_precision="no").generate({"dialogue": "Ana: Lunch?"}, max_new_tokens=6)


def test_a_published_adapter_opens_by_its_name(on_the_hub, settings):
    _, call = on_the_hub
    call(train, settings | LORA | {"num_epochs": 1, "lr": 0.05, "push_to_hub": "opened"})
    assert call(answer, "me/opened") == answer("out")
