"""The networks of `gg.dnn`: the ensemble with its linear path, a plain one, and the user's own."""

import math
from collections.abc import Iterator

import numpy as np

from ggnet import layers
from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.fits.descent import descend, judged_rows
from ggnet.fits.judging import FOLDS, Judge
from ggnet.fits.options import Settings
from ggnet.fits.ridge import best_ridge, linear_links
from ggnet.graph.tensor import Array
from ggnet.models import Model, Sequential
from ggnet.networks.network import a_model
from ggnet.networks.objective import endings_of
from ggnet.networks.prediction import build_for, takes_rows, undoing_build
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import has_own_steps, signature_of
from ggnet.tabular.design import Design, slices
from ggnet.tabular.ensemble import TableEnsemble
from ggnet.tabular.planning import sampled
from ggnet.tabular.responses import limits_its_output
from ggnet.tracing.compiled import function

_MOST_BINS, _MOST_RAMPS = 24, 2_000
_WIDTH, _DEPTH, _DROPOUT = 64, 2, 0.1
#: Of the samples that set the knots and the linear path.
_MOST_CELLS, _MOST_ROWS = 2_500_000, 10_000


def _ensemble(design: Design, table: Array) -> tuple[Model, TableEnsemble]:
    """With its knots and limits at the rows' quantiles."""
    levels = [len(feature.shares) for feature in design.features if feature.shares is not None]
    numbers = design.floats(table[sampled(len(table), _MOST_CELLS // design.width)])[:, : design.width - len(levels)]
    bins = min(_MOST_BINS, _MOST_RAMPS // max(numbers.shape[1], 1))
    quantiles = np.quantile(numbers, np.linspace(0, 1, bins + 1), 0).T
    # Knots that only rounding keeps apart, such as the cosines of 6:00 and 18:00, would make a cliff.
    knots = [x[np.diff(x, prepend=-np.inf) > 1e-6 * np.maximum(np.abs(x), 1)] for x in quantiles]
    knots = [x if len(x) > 2 else x[:1] for x in knots]
    layer = TableEnsemble(
        len(design.outcome.start), FOLDS, (_WIDTH,) * _DEPTH, [len(x) - 1 for x in knots], levels, _DROPOUT
    )
    model = Sequential([layers.Input((design.width,)), layer])
    if knots:
        least, most = numbers.min(0), numbers.max(0)
        layer.limits.assign([least - (most - least) / 2, most + (most - least) / 2])
    if sum(layer.ramps):
        layer.knots.assign(np.hstack([[x[:-1], 1 / np.maximum(np.diff(x), 1e-12)] for x in knots]))
    return model, layer


def _linear_path(layer: TableEnsemble, design: Design, table: Array, judge: Judge) -> tuple[Array, Array]:
    """Centres the features. Gives the weights of a blend of two ridges, and its links for the judged rows.

    One ridge is linear in each number, and the other may bend at the knots.
    """
    count, ramps, features = len(layer.ramps), np.array(layer.ramps, int), function(layer.linear_features)
    multipliers = np.ones(layer.scaling.shape[1])
    multipliers[count : count + ramps.sum()] = np.repeat(2 / np.sqrt(np.maximum(ramps, 1)), ramps)
    layer.scaling.assign([0 * multipliers, multipliers])
    width = layer.linear.shape[0]
    judged = judged_rows(design, len(table))
    rows = sampled(len(table), min(max(_MOST_CELLS // width, 500), len(judged), _MOST_ROWS))

    def parts(rows: Array) -> Iterator[Array]:
        return (np.asarray(features(design.floats(table[rows[part]]))) for part in slices(len(rows), width))

    x = np.concatenate(list(parts(rows)))
    centre, scale = x.mean(0, float), np.append(x[:, :count].std(0, float), np.ones(width - count))
    scale = np.where(scale > 0, scale, 1)
    places, candidates = np.arange(width), []
    is_straight = (places < count) | (places >= 2 * count + ramps.sum())
    for is_used in (is_straight, places >= 0)[: 1 + bool(count)]:
        weights = np.zeros((1 + width, FOLDS, layer.units))
        weights[np.append(True, is_used)] = best_ridge(
            (x[:, is_used] - centre[is_used]) / scale[is_used], judge.rows(rows)
        )
        weights[1:] /= scale[:, None, None]
        weights[0] -= np.tensordot(centre[:count], weights[1 : 1 + count], 1)
        candidates.append(weights)
    layer.scaling.assign([centre[count:] / multipliers, multipliers])
    candidates.append((candidates[0] + candidates[-1]) / 2)
    together = np.stack(candidates, 1)
    links = np.concatenate([linear_links(part, together) for part in parts(judged)])
    best = int(np.argmin([judge.rows(judged).error(links[:, place]) for place in range(len(candidates))]))
    return candidates[best], links[:, best]


def train_ensemble(design: Design, table: Array, judge: Judge, settings: Settings, level: int) -> Model:
    design.members = FOLDS
    model, layer = _ensemble(design, table)
    weights, links = _linear_path(layer, design, table, judge)
    weights[0] -= design.outcome.start
    layer.blend(descend(model.to(settings.backend), design, table, judge, settings, level, links), weights)
    return model


def _own_model(given: object, design: Design) -> Model:
    outcome, units = design.outcome, len(design.outcome.start)
    made = given if isinstance(given, Model) else given(design.width, units)  # type: ignore[operator]
    model: Model = checks.checked("dnn", "model(n_inputs, n_outputs)", made, a_model)
    if not takes_rows(model) or has_own_steps(model):
        raise ShapeError("gg.dnn needs a model with one input and one output, each a row of numbers, and no own steps.")
    with undoing_build(model):
        build_for(model, (None, design.width))
        ends = signature_of(model)
        inputs, outputs = (math.prod(x[0].shape[1:]) for x in (ends.input_specs, ends.output_specs))  # type: ignore[arg-type]
        if inputs != design.width:
            raise ShapeError(
                f"The terms make {design.width} inputs, but the model takes {inputs}. Leave out its Input."
            )
        allowed = {"multinomial": [units], "binomial": [1, 2]}.get(outcome.name, [1, units])
        if outputs not in allowed:
            raise ShapeError(
                f"For {outcome.response.text!r} the model must end in {allowed[0]} units, but has {outputs}."
            )
        usual = ("softmax" if outputs > 1 else "sigmoid") if outcome.name in ("binomial", "multinomial") else None
        if limits_its_output(model) and (usual is None or endings_of(model)[0] != usual):
            raise ArgumentError(
                f"The {outcome.name} family brings its own link, so the model must end with no activation"
                + (f", or with a {usual}." if usual else ".")
            )
    design.ending = usual if limits_its_output(model) else None
    set_preprocessor(model, None)
    return model


def train_single(design: Design, table: Array, judge: Judge, settings: Settings, level: int) -> Model:
    """It holds out the first fold."""
    if settings.model is None:
        last = layers.Dense(len(design.outcome.start), kernel_initializer="zeros")
        hidden = [layers.Dense(size, "relu") for size in settings.hidden]
        model: Model = Sequential([layers.Input((design.width,)), *hidden, last])
    else:
        model = _own_model(settings.model, design)
    descend(
        model if settings.backend == "auto" else model.to(settings.backend), design, table, judge, settings, level, None
    )
    return model


def linear_model(design: Design, weights: Array, backend: str) -> Model:
    """A GLM as a model."""
    model = Sequential([layers.Input((design.width,)), layers.Dense(weights.shape[-1])])
    model.set_weights([weights[1:, 0], weights[0, 0] - design.outcome.start])
    model.compile("adam", design.loss(), backend=backend)
    return model
