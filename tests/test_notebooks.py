"""The recipes' notebooks, in a real kernel, with a tiny model in place of theirs."""

import nbformat
from nbclient import NotebookClient

from tests.support.tiny import ROOT

INTERRUPT = """
import signal
hook = run.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
run.train()
"""


def test_they_run_show_progress_and_curves_and_survive_an_interrupt(tiny_model):
    notebooks = [nbformat.read(path, as_version=4) for path in sorted((ROOT / "recipes").glob("*.ipynb"))]
    cells = [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M", tiny_model())
    trains = [cell for cell in cells if "run.train()" in cell.source]
    interrupted = nbformat.v4.new_code_cell(INTERRUPT, metadata={"tags": ["raises-exception"]})
    at = cells.index(trains[-1])
    cells[at:at] = [interrupted, nbformat.v4.new_code_cell("hook.remove()")]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=240).execute()

    assert len(trains) == len(notebooks) == 2
    assert any("Stopped after step 1" in output.get("evalue", "") for output in interrupted.outputs)
    for cell in trains:
        shown = "".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)
        assert shown.count("<progress") == 1 and shown.count("<svg") == 2 and "eval loss" in shown
    assert "step 34/34" in str(trains[-1].outputs)
