"""The figure at the top of each large bundled config is the one that the planner gives today, and is plausible."""

import copy
import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from finetune.cli import run_command
from tests.families.support import exhaustive_but
from tests.support.published import OTHER_FAMILIES, llama_config
from tests.support.runs import flags
from tests.support.tiny import ROOT, write_jsonl
from tests.vision.models import save_vision_model

PUBLISHED_PARAMETERS = {
    "1B": 1_235_814_400,
    "3B": 3_212_749_824,
    "8B": 8_030_261_248,
    "11B": 10_642_941_475,
    "70B": 70_553_706_496,
}


def planned(config, model, tokenizer, capsys):
    """The plan for the machine that the config names, once its figure is found to be the listed one."""
    listed, processes, gigabytes = re.search(
        r"([\d.]+) GiB on (?:each of (\d+))?\D+(\d+) GB", config.read_text()
    ).groups()
    model.save_pretrained("model")
    rows = [{"input_ids": [10 + row] + [9] * 1023} for row in range(128)]
    given = {"config": config, "model_name": "model", "tokenizer_name": tokenizer, "run_validation": False}
    given |= {"dataset": write_jsonl(Path("rows.jsonl"), rows), "chat_template": "plain"}
    machine = {"world_size": processes or 1, "device_memory": f"{gigabytes}GB"}
    assert run_command(["plan", *flags(given | machine), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["memory"]["fits"] and f"{plan['peak_memory_bytes'] / 2**30:.1f}" == listed
    assert plan["peak_memory_bytes"] <= 0.9 * int(gigabytes) * 1e9
    return plan


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("llama*.yaml")), ids=lambda path: path.stem)
def test_the_listed_estimate(config, tiny_model, tmp_path, capsys):
    size = re.search(r"model_name: .*-(\d+B)-", config.read_text())[1]
    tokenizer = save_vision_model("mllama", tmp_path / "model") if size == "11B" else tiny_model()
    plan = planned(config, llama_config(size), tokenizer, capsys)

    # Bytes for each weight: in fp32 with a gradient and two moments; in 4 bits, where the ends stay in 16; or in bf16.
    low, high = (16, 16.01) if "full" in config.stem else (0.7, 0.85) if "qlora" in config.stem else (2, 2.2)
    state = sum(plan["memory"]["parts"][name] for name in ("weights", "gradients", "optimizer"))
    assert low <= state * plan["memory"]["world_size"] / PUBLISHED_PARAMETERS[size] <= high
    assert state < plan["peak_memory_bytes"]


@pytest.mark.parametrize("name", exhaustive_but(["gpt-oss-20b"], OTHER_FAMILIES))
def test_the_listed_estimate_of_another_family(name, tiny_model, capsys):
    [config] = (path for path in (ROOT / "configs").glob("*.yaml") if f"/{name}\n" in path.read_text())
    model_type, sizes, published = OTHER_FAMILIES[name]
    plan = planned(config, AutoConfig.for_model(model_type, **copy.deepcopy(sizes)), tiny_model(), capsys)
    execution, parts = plan["execution"], plan["memory"]["parts"]
    trained = execution["trained_parameters"]
    assert execution["parameters"] - trained == pytest.approx(published, rel=0.005)
    low, high = (0.56, 0.8) if "qlora" in config.stem else (1.99, 2.01)
    assert low <= (parts["weights"] * plan["memory"]["world_size"] - 4 * trained) / published <= high
    if active := re.search(r"-A(\d+)B", name):
        assert round(execution["active_parameters"] / 1e9) == int(active[1])
