"""The notebooks, run in a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.display.kernels import ROOT, started_kernel
from tests.display.pages import HAS_DOT

EXAMPLES = ROOT / "examples"


class Shown:
    def __init__(self, name, folder):
        with started_kernel(folder) as manager:
            notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
            # A timer cuts what is printed into messages, even within a line, and late ones would be dropped.
            client = NotebookClient(notebook, km=manager, timeout=300, iopub_timeout=300, coalesce_streams=True)
            outputs = [output for cell in client.execute().cells for output in cell.get("outputs", ())]
            client.kc.stop_channels()
        warnings = [x.text for x in outputs if x.get("name") == "stderr" and "font cache" not in x.text]
        assert not warnings
        bundles = [output.get("data") or {"text/plain": output.text} for output in outputs]
        self.text, self.html = ("\n".join(x.get(kind, "") for x in bundles) for kind in ("text/plain", "text/html"))
        self.plots = sum("image/png" in bundle for bundle in bundles)
        assert not any(path in self.text + self.html for path in (str(ROOT), str(folder), "ipykernel_"))
        assert not list(folder.iterdir())

    def numbers(self, pattern):
        return [float(number) for number in re.findall(pattern.replace("#", r"(-?[\d.]+(?:e-\d+)?)"), self.text)]


def test_tour(tmp_path):
    shown = Shown("tour", tmp_path)
    assert shown.plots == 3 and ("<svg" in shown.html) == HAS_DOT
    assert "the same as NumPy: True" in shown.text and "# In[2]:2" in shown.text
    assert shown.numbers("accuracy: #%")[0] > 98
    assert "<jit train(points, labels): 1 trace" in shown.text and "shared w1" in shown.html
    assert shown.numbers("with no air: #°") == [45] and shown.numbers("with drag: #°") == [36]
    assert "traced again because drag changed" in shown.text


def test_derivatives(tmp_path):
    shown = Shown("derivatives", tmp_path)
    assert shown.plots == 4 and shown.numbers("error of tg.grad: #")[0] < 1e-14
    forward, *others = shown.numbers(r"by \w+: +#")
    assert others == pytest.approx([forward] * 2, abs=1e-11)
    descent, newton = shown.numbers(": # steps")
    assert newton < 10 and descent > 1000
    assert "[ 0.,  0., -1.,  2., -1.,  0.,  0.]" in shown.text
    assert "False: value inf, slope nan" in shown.text and "True: value 1000.0, slope 1.0" in shown.text
    assert "0.3535533906, and by the textbook 0.3535533906" in shown.text


def test_compiler(tmp_path):
    shown = Shown("compiler", tmp_path)
    assert shown.plots == 1 and ("<svg" in shown.html) == HAS_DOT and "softplus" in shown.html
    assert re.search(r"x\.T @ .*sigmoid", shown.text)
    assert shown.text.count("= sin(") == 2 + 1 and shown.text.count("= sqrt(") == 1
    assert shown.text.count("kernel in ") == 1 and "kernel0:" in shown.text and ".target sm_90" in shown.text
    assert "GFLOP/s" in shown.html and "hidden = np.tanh(" in shown.html
    losses = shown.numbers(r"step \d: loss #")
    assert len(losses) == 4 and losses == sorted(losses, reverse=True) and "refused: the rate" in shown.text
    assert re.search(r"(?s)sqrt.*In\[\d+\]:3", shown.text) and shown.text.endswith("True")


@pytest.mark.parametrize("name", ["tour", "derivatives", "compiler"])
def test_a_notebook_is_stored_without_outputs_and_its_links_lead_somewhere(name):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert not [link for link in re.findall(r"\]\((.*?)\)", prose) if not (EXAMPLES / link).exists()]
