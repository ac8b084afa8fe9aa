"""The tests that need a GPU, on the pretend one. To see one of them alone, run `python -m tests.pretend_gpu`."""

import re

import pytest

from tests.pretend_gpu.__main__ import run_tests
from tests.support.ranks import Job
from tests.support.tiny import ROOT

CORE = ROOT / "tests" / "gpu"
ELSEWHERE = [
    path
    for path in sorted(ROOT.glob("tests/**/test_*.py"))
    if path.parent != CORE and re.search(r"mark\.gpu\b", path.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize(
    ("card", "marks", "paths"),
    [
        pytest.param("A100", "not long", [CORE], id="core"),
        pytest.param("A100", "long", [CORE], id="more", marks=pytest.mark.exhaustive),
        pytest.param("A100", "gpu", ELSEWHERE, id="elsewhere", marks=pytest.mark.long),
        pytest.param("T4", "not long", [CORE], id="T4", marks=pytest.mark.exhaustive),
    ],
)
def test_they_pass(card, marks, paths, tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    options += ["--show-capture=stderr", "-k", "not torchrun"]  # whose new processes would have no GPU
    job = Job(1, run_tests, card, [*options, "-m", f"gpu and {marks}", *map(str, paths)])
    job.exit_codes(timeout=600)
    assert job.results() == [pytest.ExitCode.OK], job.stdout
    assert " passed" in job.stdout and "needs a CUDA device" not in job.stdout
