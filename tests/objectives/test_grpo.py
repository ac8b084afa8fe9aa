"""GRPO beside its plain loop and TRL, on any number of processes and through a kill."""

import os
import signal
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoTokenizer

import finetune
from finetune.errors import InputError
from tests.objectives.oracles import assert_has, assert_two_steps_match
from tests.objectives.rollouts import GENERATIONS, ROWS, GrpoOracle, Noting, varied, with_rollouts
from tests.objectives.test_exact import gradients_of
from tests.support.oracle import assert_tensors_match, plain_model, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, record_gradients, record_of, stop_at, weights_file

WAYS = {
    "full": {},
    "lora": LORA,
    "beta": {"beta": 0.5, "lr": 1e-2},
    "lora-beta-hot": LORA | {"beta": 0.5, "lr": 1e-2, "temperature": 1.7, "top_k": 50},
    "groups-in-parts": {"micro_batch_tokens": 24},
    "stock": {"fast_path": False, "beta": 0.1},
    "unshared": {"share_prefixes": False, "activation_checkpointing": True},
}


@pytest.mark.parametrize("way", WAYS)
def test_loss_and_gradients(grpo, way):
    assert_two_steps_match(grpo | WAYS[way])
    assert 0 < metrics("out")[0]["truncated_share"] < 1


def test_another_reference(grpo, tiny_model):
    assert_two_steps_match(grpo | {"beta": 0.01, "reference_model": tiny_model("qwen3")})
    assert metrics("out")[0]["kl"] > 0.1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", "lfm2"])
def test_other_families(grpo, tiny_model, family):
    assert_two_steps_match(grpo | {"model_name": tiny_model(family)})


def trl_step(settings, groups, oracle):
    """The loss and gradients of TRL's trainer, which is handed the same completions."""
    trl = pytest.importorskip("trl")
    tokenizer, model = AutoTokenizer.from_pretrained(settings["model_name"]), plain_model(settings["model_name"])
    tokenizer.pad_token = tokenizer.eos_token
    rows = [ROWS[number] for number in groups for _ in range(GENERATIONS)]
    fixed = {
        "prompt_ids": [oracle.samples[row["Number"]] for row in rows],
        "completion_ids": [completion for own in groups.values() for completion in own],
        "logprobs": None,
    }
    config = trl.GRPOConfig(
        **{"output_dir": "trl", "per_device_train_batch_size": len(rows), "num_generations": GENERATIONS},
        **{"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none", "loss_type": "dapo"},
        **{"beta": settings.get("beta", 0.0), "temperature": settings.get("temperature", 1.0)},
        use_bias_correction_kl=False,
    )
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = trl.GRPOTrainer(model, varied, config, rollout_func=lambda *_: dict(fixed), **given)
    if "reference_model" in settings:
        trainer.ref_model.load_state_dict(plain_model(settings["reference_model"]).state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    loss.backward()
    return loss.item(), {name: each.grad for name, each in trained(trainer.model).items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_reference", [False, True])
def test_against_trl(grpo, has_reference):
    settings = grpo | {"max_train_step": 1, "run_validation": False}
    if has_reference:
        finetune.main(**with_rollouts(settings, "other") | {"output_dir": "moved", "lr": 1e-2})
        settings |= {"beta": 0.3, "temperature": 0.8, "reference_model": "moved"}
    run = finetune.prepare(**settings)
    oracle, gradients = GrpoOracle(settings, run), record_gradients(run)
    run.train()
    loss, wanted = trl_step(settings, oracle.notes.of_step(0), oracle)
    assert metrics("out")[0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert_tensors_match(gradients[0], wanted, relative=True)


def test_only_useful_work_is_done(grpo):
    run = finetune.prepare(**grpo | {"max_train_step": 1, "batch_size_training": 11, "run_validation": False})
    oracle, shapes = GrpoOracle(grpo, run), {False: [], True: []}
    run.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, given: shapes[torch.is_grad_enabled()].append(given[0].shape)
    )
    run.train()
    groups, (prompts, *later) = oracle.notes.of_step(0), shapes[False]
    lengths = [len(each) for own in groups.values() for each in own]
    assert prompts[0] == 11, "each prompt is computed once"
    assert [rows for rows, _ in later] == [sum(each > done for each in lengths) for done in range(1, max(lengths))]
    useful = [row for row in groups if not ROWS[row]["is_flat"]]
    at_most = sum(len(oracle.samples[row]) + sum(len(each) - 1 for each in groups[row]) for row in useful)
    assert sum(shape.numel() for shape in shapes[True]) <= at_most
    assert metrics("out")[0]["equal_reward_share"] == pytest.approx(4 / 11)


def test_a_step_of_equal_rewards_has_a_gradient_of_zero_and_still_updates(grpo):
    def only_at_first(completion_ids, trainer_state, **_):
        return [float(sum(ids) * (trainer_state.global_step == 0)) for ids in completion_ids]

    run = finetune.prepare(**grpo | {"reward": only_at_first, "max_train_step": 2, "run_validation": False})
    gradients, before = record_gradients(run), []
    run.optimizer.register_step_pre_hook(lambda *_: before.append(run.model.lm_head.weight.clone()))
    run.train()
    assert gradients[1].keys() == gradients[0].keys() and not any(each.any() for each in gradients[1].values())
    assert not torch.equal(run.model.lm_head.weight, before[1]), "AdamW's momentum goes on"


def test_qlora_trains_and_resumes_with_its_reference(grpo):
    settings = grpo | LORA | {"quantization": "4bit", "beta": 0.2, "lr": 1e-2, "max_train_step": 4}
    finetune.main(**settings | {"output_dir": "whole"})
    stop_at(settings, 2)
    finetune.main(**settings | {"resume_from_checkpoint": "auto"})
    assert record_of("out") == record_of("whole") and weights_file("out") == weights_file("whole")
    assert metrics("out")[0]["kl"] == 0 < metrics("out")[-1]["kl"]


def train_until_killed(settings):
    run, steps = finetune.prepare(**settings), []

    def kill_in_the_third(*_):
        steps.append(1)
        if len(steps) == 3:
            run._loop.checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    run.optimizer.register_step_pre_hook(kill_in_the_third)
    run.train()


def test_a_killed_run_resumes_to_the_same_rollouts_and_bits(grpo, tmp_path):
    settings = grpo | {"save_steps": 1, "logging_steps": 1, "output_dir": str(tmp_path / "out")}
    finetune.main(**with_rollouts(settings, "of_whole") | {"output_dir": "whole"})
    assert Job(1, train_until_killed, with_rollouts(settings, "of_killed")).exit_codes() == [-signal.SIGKILL]
    finetune.main(**settings | {"resume_from_checkpoint": "auto"})
    assert Noting("notes").of_step(2) == Noting("of_whole").of_step(2) != {}
    assert record_of("out") == record_of("whole") and weights_file("out") == weights_file("whole")
    assert Path("out/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()


LAYOUTS = {
    "fsdp2": (2, [{"enable_fsdp": True}, {"enable_fsdp": True, "beta": 0.3, "device_memory": "1MB"}, {"beta": 0.3}]),
    "fsdp3": (3, [{"enable_fsdp": True}, LORA | {"enable_fsdp": True, "beta": 0.3, "micro_batch_tokens": 24}]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["fsdp2", pytest.param("fsdp3", marks=pytest.mark.long)])
def test_on_several_processes(grpo, layout, tmp_path):
    """With 1MB, FSDP gathers the weights for each token, and sequences are sampled one at a time."""
    ranks, variants = LAYOUTS[layout]
    shared = grpo | {"num_epochs": 1, "batch_size_training": 6 // ranks, "lr": 1e-4}
    runs = [
        with_rollouts(shared | options, f"notes{number}") | {"output_dir": str(tmp_path / str(number))}
        for number, options in enumerate(variants)
    ]
    for settings, found in zip(runs, Job(ranks, gradients_of, *runs).results()[0], strict=True):
        alone = with_rollouts(settings) | {"enable_fsdp": False, "batch_size_training": 6, "device_memory": None}
        run = finetune.prepare(**alone | {"output_dir": "out", "overwrite_output_dir": True})
        oracle, gradients = GrpoOracle(settings, run), {name: torch.from_numpy(found[name]) for name in found}
        assert_has(metrics(settings["output_dir"])[0], oracle.backward(0))
        assert_tensors_match(gradients, oracle.gradients(), relative=True)
        if not settings.get("beta"):
            assert_tensors_match(gradients, trl_step(settings, oracle.notes.of_step(0), oracle)[1], relative=True)
        run.train()
        assert [oracle.notes.of_step(index) for index in (0, 1)] == [Noting("notes").of_step(i) for i in (0, 1)]
        for line, wanted in zip(record_of(settings["output_dir"]), record_of("out"), strict=True):
            assert_has(line, wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_parallel": 2}, "does not run with --tensor_parallel"),
        ({"pipeline_parallel": 2}, "does not run with --pipeline_parallel"),
        ({"reward": None}, "learns from a reward"),
        ({"temperature": 0}, "completions are all the same"),
        ({"max_new_tokens": 640}, "leaves no room for a prompt"),
        ({"reward_weights": "1,2,3"}, "one weight for each reward"),
        ({"reward": "regex"}, "needs --reward_pattern"),
        ({"reward": "regex", "reward_pattern": "("}, "not a regular expression"),
        ({"reward": "json", "reward_schema": {"type": "thing"}}, "not a JSON Schema"),
        ({"reward": "exact_mach"}, "Did you mean exact_match"),
        ({"reward": "number"}, "takes answer, and the data has no such column"),
        ({"reward": torch.nn.Linear(1, 1)}, "is a model"),
    ],
)
def test_refusals(grpo, changes, message):
    with pytest.raises(InputError, match=message):
        finetune.prepare(**grpo | changes)
