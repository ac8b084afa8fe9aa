"""What `--auto` chooses, and that a run keeps it."""

import json
import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import finetune
from finetune.cli import run_command
from finetune.commands import auto
from tests.objectives.oracles import pair_rows
from tests.objectives.test_commands import printed
from tests.support.ranks import Job
from tests.support.runs import flags, metrics, record_of, stop_at, train_each, weights_file
from tests.support.tiny import ROOT, brief_rows, write_jsonl

TICKETS = str(ROOT / "data" / "tickets" / "test.csv")
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


@pytest.fixture
def chosen(tiny_model, capsys):
    def of(rows, *more, model=None):
        dataset = rows if isinstance(rows, str) else write_jsonl("rows.jsonl", rows)
        given = ["plan", "--auto", "--json", "--model_name", model or tiny_model(), "--dataset", dataset, *more]
        plan = json.loads(printed(capsys, *given))
        assert all(choice["reason"] for choice in plan["auto"])
        return plan | {name: value for choice in plan["auto"] for name, value in choice["flags"].items()}

    return of


def numbered(row, count=30):
    return [{key: value.replace("#", str(n)) for key, value in row.items()} for n in range(count)]


SHAPES = {
    "labels": (TICKETS, {"response_column": "team", "metric": ["accuracy", "f1"], "holdout_size": 6}),
    "text": (brief_rows("train", 20), {"metric": ["rouge"], "use_peft": True, "lora_config.lora_dropout": 0}),
    "json": (numbered({"prompt": "Row #: ", "completion": '{"n": #}'}), {"metric": ["json"]}),
    "sums": (numbered({"question": "# + 0?", "answer": "It is #."}), {"metric": ["number"]}),
    "glued": (numbered({"prompt": "Say #", "completion": "so # it is"}), {"prompt_template": "{prompt}\\n"}),
    "chat": ([{"messages": CHAT}] * 5, {"chat_template": "plain"}),
    "raw": (numbered({"text": "Some words #"}), {"context_length": 2048}),
    "pairs": (pair_rows("train", 8), {"objective": "dpo", "num_epochs": 2}),
    "verdicts": ([{"prompt": f"Q{n}: ", "completion": "A", "label": n > 2} for n in range(6)], {"objective": "kto"}),
    "teams": ([{"text": f"Mail {n}", "team": "ab"[n % 2]} for n in range(20)], {"response_column": "team"}),
    "corpus": ([{"text": f"Page {n}", "source": "ab"[n % 2], "meta": {}} for n in range(20)], {"context_length": 2048}),
    "glued-pairs": (
        numbered({"prompt": "Say #", "chosen": "so #", "rejected": "no #"}),
        {"objective": "dpo", "prompt_template": "{prompt}\\n"},
    ),
    "glued-verdicts": (
        [{"prompt": f"Say {n}", "completion": "so", "label": n > 2} for n in range(6)],
        {"objective": "kto", "prompt_template": "{prompt}\\n"},
    ),
    "zero-one": ([{"text": f"Review number {n}", "label": n % 2} for n in range(20)], {"response_column": "label"}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_goes_by_the_data(chosen, shape):
    rows, wanted = SHAPES[shape]
    assert chosen(rows).items() >= wanted.items()


def test_an_answer_that_is_an_object_is_not_passed_over(chosen):
    with pytest.raises(AssertionError, match="output is an object"):
        chosen([{"text": f"Row {n}", "output": {"n": n}} for n in range(20)])


def test_what_is_given_stays_and_brings_what_it_needs(chosen, capsys):
    found = chosen(TICKETS, "--learning_rate", "1e-5", "--batch_size_training", "3", "--load_in_4bit", "--r", "4")
    assert found.keys().isdisjoint({"lr", "global_batch_size", "lora_config.r"}) and found["rows_per_step"] == 3
    adapter, whole = (chosen(brief_rows("train", 20), "--use_peft", switch) for switch in ("true", "false"))
    assert whole["lr"] == pytest.approx(adapter["lr"] / 10) and "lora_config.r" not in whole
    assert chosen(numbered({"prompt": "#", "answer": "#"}), "--reward", "number")["num_generations"] == 8


def test_it_goes_on_from_a_supervised_run_to_preferences(settings):
    finetune.main(**settings | {"use_peft": True, "max_train_step": 1})
    given = {"model_name": "out", "dataset": pair_rows("train", 8), "auto": True, "output_dir": "second"}
    results = finetune.main(**given, max_train_step=1, generation_samples=0)
    again = finetune.main(**given, max_train_step=2, generation_samples=0, resume_from_checkpoint="auto")
    assert "eval_reward_accuracy" in results and again["steps"] == 2


def test_an_instruct_model_is_told_from_a_base_one_with_a_template(chosen, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(), chat_template=TEMPLATE)
    for name, stop in {"instruct": tokenizer.eos_token_id, "base": 77}.items():
        tokenizer.save_pretrained(name)
        AutoConfig.from_pretrained(tiny_model(), eos_token_id=stop).save_pretrained(name)
        GenerationConfig(eos_token_id=stop).save_pretrained(name)
    found = chosen(TICKETS, model="instruct")
    assert found["as_chat"] and "prompt_template" not in found and "as_chat" not in chosen(TICKETS, model="base")


def test_the_method_is_what_fits_and_the_step_is_not(chosen, tokenizer, monkeypatch):
    AutoConfig.for_model("llama", vocab_size=512, num_hidden_layers=8).save_pretrained("large")
    tokenizer.save_pretrained("large")
    small, large = (chosen(TICKETS, "--device_memory", size, model="large") for size in ("4GB", "80GB"))
    assert small["quantization"] == "4bit" and small["memory"]["fits"] and "quantization" not in large
    texts = [
        chosen(brief_rows("train", 20), "--epochs", epochs, "--device_memory", "80GB", model="large") for epochs in "14"
    ]
    assert [each["lr"] for each in (large, *texts)] == [7.5e-4, 2.6e-4, 1.3e-4]
    monkeypatch.setattr(auto, "_TARGETS_FOR_ALL_WEIGHTS", 10)
    one, eight = (
        chosen(TICKETS, "--device_memory", "16GB", "--enable_fsdp", "--world_size", size, model="large")
        for size in (1, 8)
    )
    assert one["use_peft"] and not eight["use_peft"]
    assert all(one[key] == eight[key] == small[key] for key in ("steps", "rows_per_step", "context_length", "tokens"))


def test_a_run_resumes_and_repeats_with_its_choices(tiny_model, monkeypatch, tmp_path, capsys):
    settings = {"model_name": tiny_model(), "dataset": TICKETS, "auto": True, "num_epochs": 1, "mixed_precision": "no"}
    summary = printed(capsys, *flags(settings), "--output_dir", "whole")
    assert re.search(r"^accuracy +[\d.]+ -> [\d.]+", summary, re.MULTILINE) and "precision  recall" in summary
    Job(2, train_each, settings | {"output_dir": str(tmp_path / "two")}).results()
    assert [line["loss"] for line in metrics("two")] == pytest.approx(
        [each["loss"] for each in metrics("whole")], abs=1e-3
    )
    stop_at(settings | {"output_dir": "out"}, 2)
    monkeypatch.setattr(auto, "_RATE", 1.0)
    finetune.main(**settings, output_dir="out", resume_from_checkpoint="auto")
    assert record_of("out") == record_of("whole") and weights_file("out") == weights_file("whole")
    page = Path("whole/report.html").read_text().replace("&#39;", "'")
    printed(capsys, *shlex.split(re.search(r"<pre>python -m finetune (.*)</pre>", page)[1]), "--output_dir", "again")
    assert weights_file("again") == weights_file("whole") and "What --auto chose" in page


def test_a_run_of_few_updates_says_so_twice_and_names_it(tiny_model, capsys):
    given = ["--model_name", tiny_model(), "--dataset", write_jsonl("rows.jsonl", brief_rows("train", 20))]
    assert run_command(given) == 0
    said = capsys.readouterr().err
    assert re.findall(r"This run (will make|made) only 3 updates.*--auto", said) == ["will make", "made"]
