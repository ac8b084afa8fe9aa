"""The command for a GPU host, whole, with a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cases import SMALL_CASES
from tests.support.tiny import ROOT

# Installed for development, but neither on a usual host nor carried.
ABSENT = ["IPython", "kernels", "llama_models", "nbclient", "nbformat", "openpyxl", "rouge_score", "wandb"]
ABSENT += ["chardet", "ijson"]


@pytest.mark.exhaustive
def test_it_checks_tests_and_times_without_the_packages_that_a_host_lacks(tmp_path):
    Path("sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    arguments = ["-m", "benchmarks.gpu", "--small", "--rounds", "1", "--minutes", "30", "--output", tmp_path / "out"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr

    found = json.loads(Path("out/results.json").read_text())
    assert found["stages"]["check"]["status"] == found["stages"]["tests"]["status"] == "passed"
    for case in SMALL_CASES:
        outcome = found["cases"][case.name]
        assert outcome["status"] == "timed" and outcome["peer"].startswith("trl") and outcome["speed"] > 0
        assert any(name.endswith("compiled") for name in outcome["runs"]) == case.compiles
    assert Path("out/results.md").read_text() in finished.stdout
