"""The recipes' notebooks, in a real kernel, with a tiny model in place of theirs."""

import re

import nbformat
from nbclient import NotebookClient

from tests.support.tiny import ROOT

PATHS = [ROOT / "recipes" / f"{name}.ipynb" for name in ("rewards", "own_data", "quickstart")]
INTERRUPT = """
import signal
hook = run.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
run.train()
"""


def test_they_run_show_progress_and_curves_and_survive_an_interrupt(tiny_model):
    notebooks = [nbformat.read(path, as_version=4) for path in PATHS]
    cells = [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "code"]
    for number, cell in enumerate(cells):
        cell.id = str(number)
        cell.source = re.sub(r"HuggingFaceTB/[\w-]+", tiny_model(), cell.source).replace("../data", str(ROOT / "data"))
        cell.source = cell.source.replace("as_chat=True", 'as_chat=True, chat_template="plain", max_train_step=2')
    trains = [cell for cell in cells if "run.train()" in cell.source]
    interrupted = nbformat.v4.new_code_cell(INTERRUPT, metadata={"tags": ["raises-exception"]})
    at = cells.index(trains[-1])
    cells[at:at] = [interrupted, nbformat.v4.new_code_cell("hook.remove()")]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=240).execute()

    assert len(trains) == len(list(ROOT.glob("recipes/*.ipynb")))
    assert any("Stopped after step 1" in output.get("evalue", "") for output in interrupted.outputs)
    assert "Right on held-out prompts" in str(cells[3].outputs) and "<svg" in str(trains[0].outputs)
    for cell in trains[1:]:
        shown = "".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)
        assert shown.count("<progress") == 1 and shown.count("<svg") == 2 and "eval loss" in shown
    assert "step 34/34" in str(trains[-1].outputs)
