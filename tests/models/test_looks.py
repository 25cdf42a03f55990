import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient

import ggnet as gg
from ggnet import layers as L
from tests.helpers import ROOT, mlp, normal, python

matplotlib.use("agg")
HOSTILE = "<img src=x onerror=alert(1)>&$\\frac{$"


def test_names_stay_text_in_html_and_in_plots():
    model = mlp(L.Dense(2, name=HOSTILE), metrics=[gg.metrics.MeanAbsoluteError(HOSTILE)])
    history = model.fit(normal(8, 6), normal(8, 3), verbose=0)
    for page in (model._repr_html_(), history._repr_html_()):
        assert "<img" not in page
        assert "&lt;img" in page
    for figure in (model.plot(), history.plot()):
        figure.canvas.draw()


def test_a_history_has_a_panel_per_metric():
    history = mlp(metrics=["mae"]).fit(
        normal(8, 6), normal(8, 3), epochs=4, verbose=0, validation_split=0.5, validation_freq=2
    )
    panels = history.plot().axes
    assert [axes.get_title() for axes in panels] == ["loss", "mae"]
    training, validation = panels[1].lines
    assert list(training.get_ydata()) == history.history["mae"]
    assert (list(validation.get_xdata()), list(validation.get_ydata())) == ([2, 4], history.history["val_mae"])


def test_the_graph_shows_each_call_and_no_boxes_overlap():
    x = gg.Input((4, 3), name="x")
    shared = L.Dense(3, name="shared")
    steps, state = L.GRU(3, return_sequences=True, return_state=True, name="gru")(shared(x))
    model = gg.Model(x, [x + steps, shared(state), x >> L.Flatten()]).freeze("gru")
    figure = model.plot()
    figure.canvas.draw()
    boxes = [text for text in figure.axes[0].texts if text.get_text()]
    assert sum(text.get_text().startswith("shared") for text in boxes) == 2
    assert "gru (GRU)\n(None, 4, 3), (None, 3)  frozen" in [text.get_text() for text in boxes]
    extents = [text.get_window_extent() for text in boxes]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)


def test_a_missing_extra_says_what_to_install():
    code = "sys.modules['matplotlib'] = None; mlp().plot()"
    assert "pip install matplotlib" in python(code, check=False).stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_tour_runs_under_a_real_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    kinds = [kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})]
    assert kinds.count("image/png") == sum(
        cell.source.count(".plot()") for cell in notebook.cells if cell.cell_type == "code"
    )
    assert "text/html" in kinds


def test_people_see_epochs_from_one_and_the_best_one_marked():
    history = mlp().fit(normal(8, 6), normal(8, 3), epochs=4, verbose=0, validation_split=0.5)
    history.history["val_loss"] = [3.0, 2.0, 1.0, 4.0]
    (mark,) = history.plot().axes[0].collections
    assert (mark.get_label(), mark.get_segments()[0][0, 0]) == ("best epoch: 3", 3)
    assert (history.to_frame().val_loss.idxmin(), history.to_frame(first=1).val_loss.idxmin()) == (2, 3)
    assert "<th>4</th>" in history._repr_html_() and "<th>0</th>" not in history._repr_html_()


@pytest.mark.parametrize(("verbose", "shown"), [("auto", [1, 20, 40, 45]), (2, range(1, 46))])
def test_many_quick_epochs_take_few_lines(verbose, shown, capsys):
    model = mlp()
    stop = gg.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == 44))
    model.fit(normal(8, 6), normal(8, 3), epochs=200, verbose=verbose, callbacks=[stop])
    lines = [line.split()[1] for line in capsys.readouterr().out.splitlines() if " steps - " in line]
    assert lines == [f"{epoch}/200" for epoch in shown]
