"""The figure at the top of each large bundled config is the one that the planner gives today."""

import json
import re
from pathlib import Path

import pytest

from finetune.cli import run_command
from tests.support.published import llama_config
from tests.support.runs import flags
from tests.support.tiny import ROOT, write_jsonl
from tests.vision.models import save_vision_model


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("llama*.yaml")), ids=lambda path: path.stem)
def test_the_listed_estimate(config, tiny_model, tmp_path, capsys):
    text = config.read_text()
    listed, processes, gigabytes = re.search(r"([\d.]+) GiB on (?:each of (\d+))?\D+(\d+) GB", text).groups()
    size = re.search(r"model_name: .*-(\d+B)-", text)[1]
    tokenizer = save_vision_model("mllama", tmp_path / "model") if size == "11B" else tiny_model()
    llama_config(size).save_pretrained(tmp_path / "model")
    rows = [{"input_ids": [10 + row] + [9] * 1023} for row in range(128)]
    given = {"config": config, "model_name": "model", "tokenizer_name": tokenizer, "run_validation": False}
    given |= {"dataset": write_jsonl(Path("rows.jsonl"), rows), "chat_template": "plain"}
    machine = {"world_size": processes or 1, "device_memory": f"{gigabytes}GB"}
    assert run_command(["plan", *flags(given | machine), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["memory"]["fits"] and f"{plan['peak_memory_bytes'] / 2**30:.1f}" == listed
