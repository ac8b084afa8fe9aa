"""The docs match the product. Run as a module, this regenerates the settings page and the table of families."""

import re
import shlex
from pathlib import Path

import pytest

import finetune.api
from finetune.cli import run_command
from finetune.config.describe import reference_tables
from finetune.model.architectures import ARCHITECTURES
from tests.objectives.oracles import pair_rows
from tests.support.serving import plain_and_streamed, served
from tests.support.tiny import ROOT, write_jsonl

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "data" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
SETTINGS_PAGE = ROOT / "docs" / "settings.md"
FAMILIES_PAGE = ROOT / "docs" / "families.md"


def settings_page():
    introduction, marker, _ = SETTINGS_PAGE.read_text().partition("-->\n")
    return f"{introduction}{marker}\n{reference_tables()}"


def families_page():
    features = {
        "Fast path": lambda row: not row.sees_images,
        "Tensor parallelism": lambda row: row.splits_matrices,
        "Pipeline and context parallelism, tiles": lambda row: row.splits_layers,
        "GGUF": lambda row: row.gguf,
        "`--offload_embeddings`": lambda row: row.has_plain_ends,
        "Trains on images": lambda row: row.sees_images,
    }
    lines = [["Family", "`model_type`", *features], ["---"] * (len(features) + 2)]
    for row in dict.fromkeys(ARCHITECTURES.values()):
        types = ", ".join(f"`{name}`" for name, other in ARCHITECTURES.items() if other == row)
        lines.append([row.name, types, *("yes" if has(row) else "no" for has in features.values())])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return re.sub(r"(?s)(?<=this table. -->\n).*(?=<!-- The table ends)", f"\n{table}\n", FAMILIES_PAGE.read_text())


def test_the_generated_tables_are_current():
    assert FAMILIES_PAGE.read_text() == families_page(), "run python -m tests.test_docs"
    assert SETTINGS_PAGE.read_text() == settings_page(), "run python -m tests.test_docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def on_a_tiny_model(monkeypatch, tiny_model):
    load_settings = finetune.api.load_settings
    tiny = {"model_name": tiny_model(), "max_new_tokens": 4}
    monkeypatch.setattr(finetune.api, "load_settings", lambda given: load_settings(given | tiny))
    Path("data").symlink_to(ROOT / "data")


def test_the_demo_shows_loss_and_summaries_before_and_after(on_a_tiny_model, capsys):
    assert run_command([]) == 0
    shown = capsys.readouterr().out
    before, after = map(float, re.search(r"eval loss +([\d.]+) -> ([\d.]+)", shown).groups())
    assert after < before
    assert [len(re.findall(f"^{label} ", shown, re.MULTILINE)) for label in ("reference", "before", "after")] == [4] * 3


def test_the_readmes_commands(on_a_tiny_model):
    commands = re.findall(r"^finetune (.*)", PAGES[0].read_text().replace("\\\n", ""), re.MULTILINE)
    commands[:1] = [f"plan {commands[0]} --show 1", commands[0], f"{commands[0]} --resume_from_checkpoint auto"]
    assert [run_command(shlex.split(command)) for command in commands] == [0] * 6
    assert Path("runs/first/adapter_model.safetensors").exists() and Path("runs/merged/config.json").exists()


def test_the_tutorials_commands(on_a_tiny_model):
    page = (ROOT / "docs" / "tutorial.md").read_text().replace("\\\n", "")
    [usage] = re.findall("```python\n(.*?)```", page, re.DOTALL)
    train, evaluate, serve = map(shlex.split, re.findall(r"^finetune (.*)", page, re.MULTILINE))
    assert run_command(train) == run_command(evaluate) == 0
    with served(*serve) as client:
        exec(usage.replace("http://127.0.0.1:8000/v1", str(client.base_url)), names := {})
        ticket = names["ticket"]["content"]
        answers = (
            names["reply"].choices[0].message.content,
            *plain_and_streamed(client, "tickets", ticket, max_tokens=4),
        )
    wanted = finetune.load("runs/tickets").generate(ticket, 4)
    assert wanted and {answer.strip() for answer in answers} == {wanted}


def test_the_commands_that_choose_settings(on_a_tiny_model):
    text = (ROOT / "docs" / "auto.md").read_text().replace("\\\n", "")
    plan, sweep, generate = map(shlex.split, re.findall(r"^finetune (.*)", text, re.MULTILINE))
    brief = ["--max_train_step", "2", "--generation_samples", "0"]
    assert [run_command(command) for command in (plan, [*sweep, *brief], generate)] == [0] * 3


def test_the_commands_of_the_other_objectives(tiny_model, data_files):
    Path("data").symlink_to(ROOT / "data")
    finetune.main(model_name=tiny_model(), **data_files, use_peft=True, max_train_step=1, output_dir="runs/first")
    pairs = pair_rows("train", 6)
    write_jsonl("pairs.jsonl", pairs)
    sides = [(row["prompt"], row[side], side == "chosen") for row in pairs for side in ("chosen", "rejected")]
    write_jsonl("labelled.jsonl", [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in sides])
    pages = [ROOT / "docs" / "preferences.md", *sorted(ROOT.glob("docs/objectives/*.md"))]
    text = re.sub(r"HuggingFaceTB/\S+", tiny_model(), "".join(page.read_text() for page in pages).replace("\\\n", ""))
    commands = [shlex.split(command) for command in re.findall(r"^finetune (.*)", text, re.MULTILINE)]
    brief = ["--max_new_tokens", "2", "--max_train_step", "1", "--chat_template", "plain"]
    assert [run_command([*command, *brief[: 6 if "--as_chat" in command else 4]]) for command in commands] == [0] * 10


def test_the_python_pages_example(on_a_tiny_model):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["results"]["steps"] == 17


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(settings_page())
    FAMILIES_PAGE.write_text(families_page())
