"""What the planner makes of rows that are longer than any micro-batch."""

import pytest
import torch

import finetune
from finetune.cli import run_command
from finetune.commands.plan import make_plan
from finetune.config.flags import nested_values
from finetune.config.schema import Settings
from finetune.memory import fitting
from finetune.parallel.world import PlannedWorld
from tests.support.runs import LORA, flags
from tests.support.tiny import ROOT, write_jsonl

ADAPTER = {"use_peft": True, "r": 16, "target_modules": "all-linear", "run_validation": False}
QLORA = ADAPTER | {"quantization": "4bit"}
INPUTS_OF_A_TOKEN = 33 * 4096 * 2  # of 32 layers and the last norm


@pytest.fixture
def with_row(large):
    def of(tokens, count=1, **changes):
        rows = write_jsonl("row.jsonl", [{"input_ids": [9 + at] * (tokens + 1)} for at in range(count)])
        return large | {"dataset": rows, "context_length": tokens + 1, "batching_strategy": "padding"} | changes

    return of


def assert_documented(found, tokens):
    on_card, on_host = found["peak_memory_bytes"] / 2**30, found["memory"]["host_bytes"] / 2**30
    longest = found["longest_rows"][0]["tokens"] // 1000
    line = f"| {tokens:,} | {on_card:.1f} GiB | {on_host:.0f} GiB | {longest:,},000 |"
    assert line in (ROOT / "docs" / "long-rows.md").read_text()


def test_8b_qlora_takes_350_000_tokens_on_one_card(with_row, plan):
    found = plan(with_row(350_000, **QLORA))
    assert found["memory"]["fits"] and found["execution"]["sequence_tiling"]
    assert found["execution"]["offload_activations"] and found["execution"]["micro_batch_tokens"] == 8192
    assert found["memory"]["host_bytes"] == 350_000 * INPUTS_OF_A_TOKEN
    assert_documented(found, 350_000)


def test_8b_lora_takes_a_million_tokens_on_eight(with_row, plan):
    found = plan(with_row(1_000_000, **ADAPTER, context_parallel=8, enable_fsdp=True))
    assert found["memory"]["fits"] and found["memory"]["world_size"] == 8
    assert_documented(found, 1_000_000)


def test_host_memory_is_used_only_if_tiles_are_not_enough(with_row, plan):
    tiled, whole = (plan(with_row(tokens, **QLORA))["execution"] for tokens in (150_000, 30_000))
    assert tiled["sequence_tiling"] and not (tiled["offload_activations"] or whole["sequence_tiling"])


def test_the_longest_row_fits_and_a_longer_one_gets_a_layout(with_row, plan, capsys):
    small = QLORA | {"device_memory": "16GB", "count": 2}
    here, split, *_ = plan(with_row(100, **small))["longest_rows"]
    assert (here["flags"], here["world_size"]) == ("", 1) and split["tokens"] > here["tokens"]
    assert plan(with_row(here["tokens"], **small))["memory"]["fits"]
    beyond = with_row(here["tokens"] + 100, **small)
    memory = plan(beyond)["memory"]
    assert not memory["fits"] and memory["would_fit"][-1]["flags"] == split["flags"]
    assert plan(with_row(split["tokens"], **small), *split["flags"].split())["memory"]["fits"]
    assert run_command(["plan", *flags(beyond)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"the longest row that fits has {here['tokens']:,} tokens" in said
    assert "With {flags} on {world_size} processes".format(**split) in said


def test_the_hosts_memory_limits_a_row_too(with_row, plan, monkeypatch):
    of = fitting.Planner.of
    monkeypatch.setattr(fitting.Planner, "of", lambda *given: of(*given[:-1], 64e9))
    found = plan(with_row(350_000, **QLORA))
    assert not found["memory"]["fits"]
    assert found["longest_rows"][0]["tokens"] == int(0.9 * 64e9 / INPUTS_OF_A_TOKEN)
    assert all(each["host_bytes"] * each["world_size"] <= 64e9 for each in found["longest_rows"])


@pytest.mark.parametrize(("tokens", "is_answered"), [(100_000, True), (350_000, False)])
def test_a_prompt_that_is_too_long_to_answer_is_only_scored(with_row, tokens, is_answered, caplog):
    row = {"input_ids": [9] * tokens, "labels": [-100] * (tokens - 2) + [9, 9]}
    held_out = {"eval_dataset": write_jsonl("held.jsonl", [row]), "run_validation": True, "generation_samples": 1}
    settings = Settings(**nested_values(with_row(tokens, quantization="4bit", use_peft=True, **held_out)))
    made = make_plan(settings, PlannedWorld(0, 1, torch.device("cuda")), None)
    assert made.settings.generation_samples == is_answered
    assert ("only the loss is measured" in caplog.text) != is_answered


def test_a_family_that_cannot_be_split_is_offered_neither_tiles_nor_ranks(settings, tiny_model, plan):
    rows = write_jsonl("row.jsonl", [{"input_ids": [9] * 4000}])
    settings |= {"model_name": tiny_model("lfm2"), "dataset": rows, "context_length": 4000, "device_memory": "1MB"}
    found = plan(settings | {"run_validation": False})
    assert not found["execution"]["sequence_tiling"] and len(found["longest_rows"]) == 1


def test_train_takes_tiles_by_itself_when_a_row_needs_them(settings, plan):
    rows = write_jsonl("row.jsonl", [{"input_ids": [9] * 3000}])
    settings |= LORA | {"dataset": rows, "context_length": 3000, "run_validation": False, "num_epochs": 1}
    whole = plan(settings | {"activation_checkpointing": True})["peak_memory_bytes"]
    run, seen = finetune.prepare(**settings | {"device_memory": f"{(whole - 1e4) / 0.9e6}MB"}), set()
    run.model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda _, given: seen.add(given[0].shape[1]))
    run.train()
    assert seen == {1000, 999}
