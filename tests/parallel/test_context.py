"""Context parallelism has the oracle's loss and gradients, alone and combined, and resumes with another size."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

import finetune
from finetune.errors import InputError
from tests.adapters.methods import NF4
from tests.families.support import SPLITTING_TOKENS, on_ranks, save_dequantised
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.ranks import Job, run_cli
from tests.support.runs import LORA, flags, metrics, randomise_adapter, saved_weights, train_each
from tests.support.tiny import write_jsonl

FSDP, TILES = {"enable_fsdp": True}, {"sequence_tiling": True, "micro_batch_tokens": 40}
PACKED = {"batching_strategy": "packing", "batch_size_training": 2}
# The model, the flags that decide the result, and those that do not. The tiny models have 4 heads and 2 key heads.
EVERY_WAY = [
    ("llama3", {}, {}),
    ("qwen2", PACKED, {}),  # a window in one layer
    ("mistral", LORA, FSDP | {"activation_checkpointing": True}),
    ("smollm", PACKED | LORA, TILES),  # one key head
    ("qwen2", LORA | NF4, FSDP | TILES),
]
LAYOUTS = {
    "2": (2, {"context_parallel": 2}, EVERY_WAY),
    "3": (3, {"context_parallel": 3}, [*EVERY_WAY, ("phi3", PACKED, {})]),
    "2-fsdp2": (4, {"context_parallel": 2} | FSDP, EVERY_WAY),
    "2-hsdp": (4, {"context_parallel": 2, "hsdp": True, "sharding_group_size": 2} | FSDP, EVERY_WAY[1:2]),
    "2-ddp2": (4, {"context_parallel": 2}, EVERY_WAY[3:4]),
    "2-tp2": (4, {"context_parallel": 2, "tensor_parallel": 2}, [*EVERY_WAY[:3], ("qwen2", LORA, TILES)]),
    "families": (2, {"context_parallel": 2}, [(each, PACKED, way) for each in SPLITTING_TOKENS for way in ({}, TILES)]),
    "tiles-pp2": (2, {"pipeline_parallel": 2}, [("qwen2", {}, TILES)]),
}
MARKS = {"2": [], "families": [pytest.mark.exhaustive]}


@pytest.mark.parametrize("layout", [pytest.param(name, marks=MARKS.get(name, pytest.mark.long)) for name in LAYOUTS])
def test_loss_and_gradients_are_the_oracles(settings, tiny_model, layout, tmp_path):
    (ranks, options, cases), runs, oracles = LAYOUTS[layout], [], []
    for number, (family, method, execution) in enumerate(cases):
        own = settings | method | {"model_name": tiny_model(family), "max_train_step": 1, "save_model": False}
        own |= {"global_batch_size": own.pop("batch_size_training")}
        alone = {name: value for name, value in own.items() if name not in NF4}
        alone |= {"model_name": save_dequantised(own, tmp_path / "dense")} if "quantization" in own else {}
        run = finetune.prepare(**alone)
        randomise_adapter(run.model)
        oracles.append(Oracle(alone, run))
        start = {name: weight.detach() for name, weight in trained(run.model).items() if "lora_" in name}
        runs.append((own | options | execution | {"output_dir": str(tmp_path / str(number))}, start))
    gradients, said = on_ranks(ranks, runs)
    assert said.count("fast path.") == len(runs) and "goes without" not in said and "Warning" not in said
    for (own, _), oracle, found in zip(runs, oracles, gradients, strict=True):
        before = metrics(own["output_dir"], "eval_loss")[0]["eval_loss"]
        assert before == pytest.approx(oracle.eval_loss(), abs=1e-4)
        assert_steps_match(metrics(own["output_dir"]), [oracle.backward(0) | {"learning_rate": own["lr"]}])
        right = oracle.gradients()
        assert_tensors_match({name: found[name] for name in right}, right, relative=True)


def count_embedded(settings):
    run, counts = finetune.prepare(**settings), []
    run.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: counts.append(given[0].numel()))
    run.train()
    return counts


@pytest.mark.long
def test_each_rank_takes_its_part_of_any_row_even_one_with_no_target_in_it(settings):
    rows = [{"input_ids": [5, 6]}, {"input_ids": list(range(5, 106)), "labels": [-100] * 100 + [105]}]
    settings |= {"dataset": write_jsonl("rows.jsonl", rows), "run_validation": False, "batch_size_training": 1}
    job = Job(3, count_embedded, settings | {"context_parallel": 3, "num_epochs": 1})
    finetune.main(**settings | {"num_epochs": 1, "output_dir": "alone"})
    assert [sorted(counts)[-2:] for counts in job.results()] == [[1, 34]] * 3
    assert_tensors_match(saved_weights(settings), saved_weights({"output_dir": "alone"}))


@pytest.mark.long
def test_a_checkpoint_resumes_and_is_evaluated_with_another_size(settings):
    settings |= {"save_steps": 2, "generation_samples": 2, "max_new_tokens": 3}
    first = Job(2, train_each, settings | FSDP | {"context_parallel": 2})
    run = finetune.prepare(**settings | {"output_dir": "alone"})
    oracle, answers = Oracle(settings, run), run.train()["answers"]
    lines, resumed = oracle.train(), settings | {"resume_from_checkpoint": "out/checkpoint-2"}
    assert first.results()[0][0]["answers"] == answers
    second = Job(3, train_each, resumed | {"context_parallel": 3, "output_dir": "three"})
    finetune.main(**resumed | {"output_dir": "one"})
    second.results()
    for folder in ("out", "three", "one"):
        assert_steps_match(metrics(folder), lines)
        assert_tensors_match(saved_weights({"output_dir": folder}), trained(oracle.model))
    asked = {"checkpoint": "three", "context_parallel": 2, "micro_batch_tokens": 50, "output_dir": "scores"}
    assert Job(2, run_cli, "evaluate", *flags(asked)).exit_codes() == [0, 0]
    scores = json.loads(Path("scores/evaluation.json").read_text())
    assert scores["eval_loss"] == pytest.approx(oracle.eval_loss(), abs=1e-4)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "gemma4", "own_attention"])
def test_a_family_whose_layers_cannot_be_split_is_refused_by_name(settings, tiny_model, family):
    config = AutoConfig.from_pretrained(tiny_model(family))
    config.save_pretrained("only_a_config")
    with pytest.raises(InputError, match=rf"--context_parallel splits the rows of .* is a {config.model_type} model"):
        finetune.prepare(**settings | {"model_name": "only_a_config", "context_parallel": 2})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, "needs a multiple of 2 processes, and this job has 1"),
        ({"pipeline_parallel": 2}, "does not run with --pipeline_parallel"),
        ({"fast_path": False}, "a part of the fast path"),
        ({"objective": "grpo", "reward": "number"}, "writes its own text"),
    ],
)
def test_other_refusals(settings, changes, reason):
    with pytest.raises(InputError, match=reason):
        finetune.prepare(**settings | changes | {"context_parallel": 2})
