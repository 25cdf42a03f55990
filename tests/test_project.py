"""The docs, the examples and the package, as a user meets them."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def code_in(page):
    """Its blocks, each with its language. A tutorial's cells are none of them: `make docs` runs those."""
    return re.findall(r"^```(python|c|console)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def case(page):
    needs_hub = any(re.search(r"pretrained\.load\(|ggnet finetune", code) for _, code in code_in(page))
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.hub] * needs_hub)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if code_in(page)])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    names = {"__name__": "docs"}
    for language, code in code_in(page):
        if language == "python":
            exec(code, names)
        elif language == "c":
            (tmp_path / "main.c").write_text(code, "utf-8")
        else:
            subprocess.run(["sh", "-ec", re.sub(r"(?m)^\$ ", "", code)], check=True)


def test_the_links_in_the_docs_lead_to_files():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\((?!http)([\w./-]+)[#)]", page.read_text("utf-8"))]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def example(name, *arguments):
    """The number at the end of each line that the example prints, by the text before it."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"^(?!Sample)(.*?):? +([0-9][0-9.e+-]*|True)$", done.stdout, re.MULTILINE)
    return {label: float(value.replace("True", "1")) for label, value in found}


def test_digits():
    scores = example("digits")
    assert scores["Test accuracy"] > 0.96
    assert scores["Largest difference after reloading"] == 0


def test_vulkan_parity(vulkan_device):
    differences = example("vulkan_parity")
    assert len(differences) == 4
    assert max(differences.values()) < 1e-4


def test_co2_forecast():
    scores = example("co2_forecast")
    assert scores["LSTM"] < scores["Baseline, the same change as a year ago"]


def test_char_transformer():
    scores = example("char_transformer", "--epochs", "1")
    assert scores["Transformer"] < scores["Baseline, pairs of characters"]


def test_residual_cnn():
    scores = example("residual_cnn")
    assert scores["Residual CNN"] > scores["Baseline, logistic regression"]


def test_fine_tuning():
    scores = example("fine_tuning")
    assert scores["The base is unchanged"]
    assert scores["Test accuracy with the frozen base"] > 0.85


def test_quantize():
    scores = example("quantize", "--digits")
    assert scores["f32, bytes"] > 5 * scores["q4_0 with importance, bytes"]
    errors = [scores[f"{name}, output error"] for name in ("worst layer in q8_0", "q4_0 with importance", "q4_0")]
    assert 0 < errors[0] < errors[1] < errors[2] < 0.1


def test_vae():
    scores = example("vae")
    assert scores["VAE, at most"] < 0.85 * scores["Baseline, independent pixels, nats per image"]


def test_wgan():
    scores = example("wgan")
    assert scores["WGAN"] < 0.3 * scores["Baseline, a normal distribution, distance to the ring"]


def test_distiller():
    scores = example("distiller")
    assert scores["Student's, before"] < 0.3 and scores["Student's, after"] > 0.93


def test_pinn():
    assert example("pinn")["Largest error against the exact solution"] < 0.01


def test_q_learning():
    scores = example("q_learning")
    assert scores["Steps that the learned policy takes"] == scores["Steps on the shortest path"]
