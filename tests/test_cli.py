import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

import finetune
from finetune import cli
from finetune.config.describe import VERBS
from finetune.config.flags import FIELDS
from finetune.config.load import load_settings
from tests.support.runs import LORA, command, flags, metrics, python
from tests.support.tiny import write_jsonl


class Parsed(BaseException):
    """Gets past the command's own error handling."""


@pytest.fixture
def parse(monkeypatch):
    def stop(**given):
        raise Parsed(load_settings({"model_name": "m", **given}))

    def parse(*arguments):
        with pytest.raises(Parsed) as caught:
            cli.run_command(arguments)
        return caught.value.args[0]

    monkeypatch.setattr(cli.api, "main", stop)
    return parse


@pytest.mark.parametrize(
    "folder", ["2024_01", "1.10", "run#1", "a,b", "True", "[x]", "-", "a=b", "-1e-3", "-{a}", " a "]
)
def test_text_stays_as_typed(parse, folder):
    assert parse("--output_dir", folder).output_dir == folder


@pytest.mark.parametrize("folder", ["--", "-h", "--lr", "-x y", "=", " a"])
def test_an_equals_sign_admits_any_value(parse, folder):
    assert parse(f"--output_dir={folder}").output_dir == folder


@pytest.mark.parametrize(
    "line",
    [
        "--lora_config.lora_alpha 4",
        "-lora_alpha 4",
        "-lora-alpha=4",
        "--lora-config.lora_alpha=4",
        "--train_config.lora_alpha 4",
        "--lora_config.lora_alpha 2 --lora_alpha 4",
    ],
)
def test_the_spellings_of_one_flag(parse, line):
    assert parse("--use_peft", *line.split()).lora_config.lora_alpha == 4


def test_booleans_lists_and_spellings(parse):
    assert parse("--use_peft", "false").use_peft is False
    assert parse("train", "--use-peft", "--lr=1e-3").use_peft is True
    assert parse("--mixed_precision").mixed_precision == "auto"
    assert parse("--train_config.mixed_precision", "False").mixed_precision == "no"
    for typed, names in {"q_proj": ("q_proj",), "a.b,c.d": ("a.b", "c.d"), "['a', 'b']": ("a", "b")}.items():
        assert parse("--target_modules", typed).lora_config.target_modules == names


def test_no_arguments_runs_the_demo_and_says_so(parse, capsys):
    assert parse().dataset == "demo_dataset"
    assert "running the demo" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num_epoch 1", "Did you mean --num_epochs?"),
        ("--lora_config.rnak 4", "Did you mean --lora_config.r?"),
        ("--normalize", "no setting --normalize"),
        ("-num_ep 1", "no setting --num_ep"),
        ("--confg demo", "Did you mean --config?"),
        ("--lora_config 4", "is a group of settings"),
        ("--lr -1e-3", "greater than or equal to 0"),
        ("--use_peft=true stray", "'stray' belongs to no flag"),
        ("--config", "--config needs a value"),
        ("--use_peft maybe", "should be true or false"),
        ("--lr -1", "greater than or equal to 0"),
        ("--lr 1 stray", "'stray' belongs to no flag"),
        ("--output_dir --use_peft", "--output_dir needs a value"),
        ("-- --interactive", "no setting"),
        ("--dataset missing.csv", "is not a file"),
        ("--model_name ./missing", "is not a folder"),
        ("--model_name ~no_such_user/model", "is not a folder"),
        ("--resume_from_checkpoint ~no_such_user/run", "is not a folder"),
        ("--config ~no_such_user.yaml", "no config file"),
        ("--deepspeed ~no_such_user.json", "Cannot read --deepspeed"),
        ("--output_dir /dev/null/out", "is not a folder"),
        ("--device cuda --device mps", "--device mps is not available"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(line, message, capsys):
    assert cli.run_command(["--model_name", "some/model", *line.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and len(err.splitlines()) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "no command 'trian'"),
        ("train", "--model_name is required"),
        ("plan --shw 1", "Did you mean --show?"),
        ("train --show 1", "no setting --show"),
        ("export --chekpoint out", "Did you mean --checkpoint?"),
        ("export --learning_rate 1", "--help all lists the flags"),
        ("check stray", "'stray' belongs to no flag"),
    ],
)
def test_verbs(line, message, capsys):
    assert cli.run_command(line.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--help"], 0), (["generate", "--help", "all"], 0), (["--num_epoch", "1"], 2), (["--lr", "x"], 2)],
)
def test_help_and_mistakes_answer_without_the_heavy_libraries(arguments, code):
    finished = python("-X", "importtime", "-m", "finetune", *arguments)
    imported = set(re.findall(r"\| +(\w+)", finished.stderr))
    assert finished.returncode == code
    assert "pydantic" in imported and not imported & {"torch", "transformers", "datasets", "numpy", "wandb"}


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_output_that_nobody_reads_ends_quietly(flag):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        finished = subprocess.run([sys.executable, "-m", "finetune", flag], stdout=pipe, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (141, b"")


@pytest.fixture
def shown(monkeypatch, capsys):
    def shown(*arguments):
        assert cli.run_command(arguments) == 0
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    return shown


def listed_flags(text):
    return re.findall(r"^  --(\S+)", text, re.MULTILINE)


def test_help_lists_every_flag_under_a_heading(shown):
    text = shown("train", "--lr", "1", "-h", "all")
    assert all(f"  --{name} " in text for name in FIELDS)
    assert {"Model:", "Data:", "Optimisation:"} <= set(text.splitlines())


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_help_fits_a_screen_and_leads_to_the_rest(shown, verb):
    short, whole = shown(verb, "--help"), shown(verb, "--help", "all")
    assert short.startswith(f"usage: finetune {verb} ") and len(short.splitlines()) <= 40
    assert set(listed_flags(short)) <= set(listed_flags(whole))
    assert ("--help all" in short) == (short != whole)
    refused = {"config"} if verb in ("evaluate", "generate") else set()
    assert set(listed_flags(whole)) == set(VERBS[verb].flags) - refused


def test_help_without_a_verb_has_the_verbs_and_the_common_flags_of_train(shown):
    text = shown("--help")
    assert text == shown("help") and len(text.splitlines()) <= 45
    assert re.findall(r"^  (\w+) ", text, re.MULTILINE) == list(VERBS)
    assert listed_flags(text) == listed_flags(shown("train", "--help"))
    assert listed_flags(text)[:2] == ["model_name", "dataset"]


def test_help_gives_no_default_where_the_run_decides(shown):
    assert "[samsum_dataset]" in shown("train", "--help")
    assert "--dataset" in shown("evaluate", "--help") and "[samsum_dataset]" not in shown("evaluate", "--help")


def test_the_command_equals_the_function_and_keeps_results_and_logs_apart(settings):
    settings |= LORA | {"logging_steps": 2}
    finished = command(*flags(settings | {"output_dir": "2024_01"}))
    results = finetune.main(**settings)
    assert finished.returncode == 0, finished.stderr
    assert [line["loss"] for line in metrics("2024_01")] == [line["loss"] for line in metrics("out")]
    assert f"-> {results['eval_loss']:.4f}" in finished.stdout and "step 2/6" not in finished.stdout
    assert re.findall(r"step (\d)/6  epoch \d  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", finished.stderr) == list(
        "1246"
    )
    assert "\x1b" not in finished.stderr and "Warning" not in finished.stderr


def test_a_terminal_gets_a_bar(settings):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, "-m", "finetune", *flags(settings)], stderr=terminal, env=environment
    ) as run:
        os.close(terminal)
        shown = b""
        with os.fdopen(reader, "rb", buffering=0) as screen, pytest.raises((OSError, EOFError)):
            while chunk := screen.read(4096):
                shown += chunk
            raise EOFError
    assert run.returncode == 0
    assert re.search(r"6/6.*━.*loss [\d.]+.*tokens/s.*left", shown.decode())


def test_divergence_exits_1_without_a_traceback(settings, capsys):
    assert cli.run_command(flags(settings | {"lr": 1e30, "run_validation": False})) == 1
    assert re.search(r"error: At step \d the .* no update was made", capsys.readouterr().err)


def test_data_cannot_steer_the_terminal(settings, capsys):
    data = write_jsonl("[red]a.jsonl", [{"dialogue": "\x1b[2J[bold]", "summary": "b"}, {"dialogue": "a"}])
    changes = {"dataset": data, "eval_dataset": data, "generation_samples": 1, "max_new_tokens": 2}
    assert cli.run_command(flags(settings | changes)) == 0
    out, err = capsys.readouterr()
    assert r"\x1b[2J[bold]" in out and "[red]a.jsonl" in err and "\x1b" not in out + err


def test_results_print_in_an_ascii_locale(settings):
    data = write_jsonl("accents.jsonl", [{"dialogue": "Zoë: hi", "summary": "Zoë waves."}])
    changes = {"eval_dataset": data, "generation_samples": 1, "max_new_tokens": 2, "max_train_step": 1}
    finished = command(*flags(settings | changes), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 0 and r"Zo\xeb waves." in finished.stdout, finished.stderr


def test_export_takes_its_own_flags(settings, capsys):
    finetune.main(**settings | LORA | {"max_train_step": 1})
    assert cli.run_command(["export", "--checkpoint", "out", "--output-dir", "2024_01", "--dtype", "bf16"]) == 0
    assert capsys.readouterr().out == "2024_01\n" and Path("2024_01/model.safetensors.index.json").exists()
    for line, message in {
        "--lr 1": "has no flag --lr",
        "--checkpoint out": "--output_dir is required. The folder",
    }.items():
        assert cli.run_command(["export", *line.split()]) == 2
        assert message in capsys.readouterr().err


def test_the_python_api_is_small():
    assert finetune.__all__ == ["full_parameters", "load", "main", "prepare"]
    assert Path(finetune.__file__).with_name("py.typed").exists()
