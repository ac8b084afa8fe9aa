import io
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune.cli import run_command
from finetune.tracking.console import printable
from tests.support.runs import LORA
from tests.support.tiny import write_jsonl

SHORT = {"max_train_step": 1, "max_new_tokens": 6}


def generate(capsys, *arguments):
    capsys.readouterr()
    assert run_command(["generate", "--checkpoint", "out", *arguments]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def test_a_prompt_and_a_file_are_asked_as_in_training(settings, capsys):
    run = finetune.prepare(**settings | LORA | SHORT)
    run.train()
    prompts = ["A: hi", "B: {x} bye, and more"]
    expected = [run.generate(prompt) for prompt in prompts]
    assert expected[0] != expected[1]
    assert generate(capsys, "--prompt", prompts[0]).strip() == printable(expected[0])
    Path("a.txt").write_text("\n\n".join(prompts))
    Path("a.csv").write_text("Dialogue\n" + "\n".join(prompts))
    for file in ("a.txt", "a.csv", write_jsonl("a.jsonl", [{"prompt": prompt} for prompt in prompts])):
        rows = [json.loads(line) for line in generate(capsys, "--dataset", file).splitlines()]
        assert [row["answer"] for row in rows] == expected
        assert rows[0]["prompt"] == "Summarize this dialog:\nA: hi\n---\nSummary:\n"


def test_the_encoding_stays_with_the_runs_own_data(settings, capsys):
    Path("old.csv").write_bytes("prompt,completion\nOù,ici\nÇa,va\nété,chaud\n".encode("mac_roman"))
    trained = finetune.main(**settings | SHORT | {"dataset": "old.csv", "eval_dataset": None, "encoding": "mac_roman"})
    capsys.readouterr()
    assert run_command(["evaluate", "--checkpoint", "out", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)
    for saved, flags in [("utf-8", []), ("mac_roman", ["--encoding", "mac_roman"])]:
        for name, text in {"a.txt": "Où", "a.csv": "prompt\nOù"}.items():
            Path(name).write_bytes(text.encode(saved))
            assert json.loads(generate(capsys, "--dataset", name, *flags))["prompt"] == "Où"


def test_prompts_are_printed_and_taken_as_they_are(settings, capsys):
    run = finetune.prepare(**settings | SHORT | {"prompt_template": "{dialogue} Gist: "})
    run.train()
    assert generate(capsys, "--prompt", "None").strip() == printable(run.generate("None"))
    assert (
        json.loads(generate(capsys, "--dataset", write_jsonl("a.jsonl", [{"prompt": " a ."}])))["prompt"]
        == " a . Gist: "
    )


def test_skipped_rows_keep_their_lines(settings, capsys):
    finetune.main(**settings | SHORT)
    Path("a.jsonl").write_text('{"dialogue": "a"}\n{"dialogue": ""}\n{oops\n{"dialogue": "b"}\n')
    Path("a.csv").write_text("id,dialogue\n1,a\n2,\n,\n4,b\n")
    for file in ("a.jsonl", "a.csv"):
        assert run_command(["generate", "--checkpoint", "out", "--dataset", file]) == 2
        assert "--skip_bad_rows" in capsys.readouterr().err
        assert run_command(["generate", "--checkpoint", "out", "--dataset", file, "--skip_bad_rows"]) == 0
        shown = capsys.readouterr()
        rows = list(map(json.loads, shown.out.splitlines()))
        assert [row["answer"] is None for row in rows] == [False, True, True, False] and "2 rows skipped" in shown.err
        assert "\nb\n" in rows[3]["prompt"] and "no dialogue" in rows[1]["skipped"]


def test_a_row_is_asked_after_its_history(settings, capsys):
    rows = write_jsonl("rows.jsonl", [{"question": "B?", "answer": "b", "history": [["A?", "a"]]}])
    finetune.main(**settings | SHORT | {"dataset": rows, "chat_template": "plain", "run_validation": False})
    prompt = json.loads(generate(capsys, "--dataset", rows))["prompt"]
    assert prompt == "<s>User:\nA?\n\nAssistant:\na<|endoftext|>\nUser:\nB?\n\nAssistant:\n"


def test_flags_that_a_command_does_not_use_are_named(settings, capsys):
    finetune.main(**settings | SHORT)
    for command, named in {
        "generate --checkpoint out --prompt a --output_dir d --encoding utf-8": "not use --output_dir, --encoding. It",
        "evaluate --checkpoint out --lr 1 --max_eval_step 1": "evaluate does not use --lr.",
        "evaluate --checkpoint out --hsdp": "--fsdp_config.hsdp has no effect without --enable_fsdp",
        f"plan --model_name out --dataset {settings['dataset']} --use_wandb": "plan does not use --use_wandb.",
    }.items():
        assert run_command(command.split()) == 0 and named in capsys.readouterr().err


def test_a_chat_remembers_its_turns(settings, capsys, monkeypatch):
    finetune.main(**settings | SHORT | {"chat_template": "plain"})
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    messages, expected = [{"role": "system", "content": "Rules"}], ""
    for line in ("One", "Two"):
        messages.append({"role": "user", "content": f"Summarize this dialog:\n{line}"})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True).strip()})
        expected += printable(messages[-1]["content"]) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    assert generate(capsys, "--system", "Rules").split() == expected.split()


@pytest.mark.parametrize("flag", ["text_column", "messages_column"])
def test_the_training_file_itself_can_be_answered(settings, capsys, flag):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Secret"}]
    rows = write_jsonl("rows.jsonl", [{"own": "Hi" if flag == "text_column" else talk}])
    finetune.main(
        **settings | SHORT | {"dataset": rows, flag: "own", "chat_template": "plain", "run_validation": False}
    )
    prompt = json.loads(generate(capsys, "--dataset", rows))["prompt"]
    assert "Hi" in prompt and "Secret" not in prompt


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset a.csv", "a.csv, line 2: there is no column dialogue"),
        ("--dataset a.csv --prompt a", "Give one of them"),
        ("--prompt a --images a.png", "needs a vision model"),
        ("--dataset a.csv --images a.png", "--images goes with --prompt"),
        ("--prompt a --prompt_template {a}", "has no effect"),
        ("--checkpoint missing", "is not a folder"),
    ],
)
def test_bad_usage(settings, capsys, arguments, message):
    finetune.main(**settings | SHORT | {"run_validation": False})
    Path("a.csv").write_text("en,fr\na,b\n")
    assert run_command(["generate", "--checkpoint", "out", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("as_text", [False, True])
def test_a_blank_prompt_is_not_answered_by_a_model_without_a_format(tiny_model, capsys, as_text):
    command = ["generate", "--checkpoint", tiny_model(), "--max_new_tokens", "2", "--dataset"]
    Path("a.csv").write_text("id,prompt\n1,a\n2,\n3, \n4,12\n")
    rows = write_jsonl("a.jsonl", [{"prompt": prompt} for prompt in ("a", None, " ", 12)])
    command.append("a.csv" if as_text else rows)
    assert run_command(command) == 2
    assert f"line {2 + as_text}: Cannot answer this prompt: no prompt." in capsys.readouterr().err
    assert run_command([*command, "--skip_bad_rows"]) == 0
    assert [json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()] == ["a", None, None, "12"]


def test_a_prompt_column_of_messages_is_asked_as_grpo_asked_it(settings, capsys):
    talk = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "One?"}]
    rows = write_jsonl("rows.jsonl", [{"prompt": talk, "answer": 1}])
    grpo = {"objective": "grpo", "reward": "number", "num_generations": 2, "chat_template": "plain"}
    finetune.main(**settings | SHORT | grpo | {"dataset": rows, "run_validation": False})
    for file in (rows, write_jsonl("as_text.jsonl", [{"prompt": json.dumps(talk)}])):
        prompt = json.loads(generate(capsys, "--dataset", file))["prompt"]
        assert prompt == "System:\nRules\n\nUser:\nOne?\n\nAssistant:\n"
