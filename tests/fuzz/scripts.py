"""One seed gives one script, which makes a random model and its data, compiles it and fits it."""

import contextlib
from typing import NamedTuple

import ggnet as gg
from tests.fuzz import compositions, mistakes
from tests.fuzz.arguments import LAYERS, Code, Dice, call, some_layers
from tests.fuzz.networks import ON_THE_HOST, STEPS, WIRINGS, Network

_REGRESSION = "mae", "mse", "rmse", call("gg.metrics.R2Score")
_BINARY = "accuracy", call("gg.metrics.AUC", 9), call("gg.metrics.Precision", 0.4), call("gg.metrics.Recall", 0.6)
_TOP = "gg.metrics.TopKCategoricalAccuracy", "gg.metrics.SparseTopKCategoricalAccuracy"
#: For each kind of target: the last activation, the loss's class and its metrics.
_HEADS = {
    "binary": ("sigmoid", "BinaryCrossentropy", _BINARY),
    "one-hot": ("softmax", "CategoricalCrossentropy", ("accuracy", call(_TOP[0], 2), "categorical_crossentropy")),
    "labels": ("softmax", "SparseCategoricalCrossentropy", ("accuracy", call(_TOP[1], 2))),
}


#: Seed n starts with step n of these.
KINDS = (*STEPS, *compositions.KINDS)


class Script(NamedTuple):
    #: Makes the layers and the data. Unless it is a composition, it also compiles `model`.
    setup: str
    #: Gives `history`, or a composition's `results`.
    fit: str
    has_mistake: bool = False

    def __str__(self):
        return f"{self.setup}\n{self.fit}"


class Head(NamedTuple):
    tensor: Code
    kind: str
    loss: object
    metrics: list


def _head(network, x, layers=None):
    d = network.dice
    reduction = d.some(reduction=d.pick("mean", "mean_with_sample_weight"))
    if d.chance():
        if d.chance():
            x = network.through(network.adapted(x, layers=layers), [call("L.Dense", d.size())], layers)
        loss = d.pick("mse", "mae", call("gg.losses.Huber", 0.5, **reduction), call("gg.losses.MeanSquaredError"))
        metrics = _REGRESSION if len(network.shape(x)) == 2 and network.shape(x)[1] else _REGRESSION[:-1]
        return Head(x, "numbers", loss, d.sample(metrics, d.randint(0, 2)))
    kind = d.choice(list(_HEADS))
    activation, loss, metrics = _HEADS[kind]
    options = d.some(from_logits=True) | d.some(**{"ignore_class": 1} if kind == "labels" else {"label_smoothing": 0.1})
    last = call("L.Dense", d.randint(1 if kind == "binary" else 2, 4), None if "from_logits" in options else activation)
    x = network.through(network.adapted(x, layers=layers), [last], layers)
    metrics = metrics[:1] if "from_logits" in options else metrics
    return Head(x, kind, call(f"gg.losses.{loss}", **options | reduction), d.sample(metrics, d.randint(0, 1)))


def _sequential(network, step):
    d, layers = network.dice, []
    x, first = network.new_input(step)
    names = [step] * (step in LAYERS) + network.random_layers(3)
    head = _head(network, network.chain(network.through(x, first, layers), names, layers), layers)
    # Without an Input, flat data would gain an axis.
    is_unbuilt = len(network.shape(x)) > 1 and d.chance(0.4)
    if is_unbuilt:
        # New layers, because those that were drawn with are built.
        sources = dict(line.split(" = ", 1) for line in network.lines)
        network.lines.clear()
        layers = [Code(sources[name]) for name in layers]
    parts = layers if is_unbuilt else [x, *layers]
    if is_unbuilt and d.chance():
        network.let(call(d.pick("Chain", "ChainWithStep"), layers), "model")
    else:
        network.let(call("gg.Sequential", parts) if d.chance() else " >> ".join(["gg.Sequential()", *parts]), "model")
    return [head]


def _functional(network, step):
    d = network.dice
    ends = [network.begin(name) for name in [step, *d.choices(STEPS, k=d.pick(0, 0, 0, 1))]]
    network.tensors += ends
    others = [name for name in STEPS if name not in LAYERS] + [*WIRINGS] * 2
    for name in [step, *(d.choice(others) if d.chance(0.35) else x for x in some_layers(d, d.pick(0, 1, 1, 2, 3)))]:
        ends[0] = network.step(name, ends[0])
        d.shuffle(ends)
    if len(ends) > 1 and d.chance():
        ends = [network.let(call("L.concatenate", [network.adapted(x, (2,)) for x in ends]))]
    heads = [_head(network, x) for x in ends + network.side_outputs[:1]]
    outputs = {f"out{index}": head.tensor for index, head in enumerate(heads)}
    outputs = heads[0].tensor if len(heads) == 1 else outputs if d.chance() else list(outputs.values())
    network.let(call("WithStep" if d.chance(0.15) else "gg.Model", _bare(list(network.inputs)), outputs), "model")
    return heads


def _bare(items):
    return items[0] if len(items) == 1 else items


def _optimizer(d):
    schedule = call("gg.optimizers.schedules.ExponentialDecay", 0.05, 2, 0.5)
    rate = d.pick(0.05, 0.05, schedule, call("gg.optimizers.schedules.CosineDecay", 0.05, 3))
    options = d.pick({}, {}, {"clipnorm": 0.5}, {"clipvalue": 0.1}, {"global_clipnorm": 1.0}) | d.some(weight_decay=0.1)
    if d.chance(0.1):
        options["gradient_accumulation_steps"] = 2
    if d.chance(0.7):
        return call("gg.optimizers.SGD", rate, momentum=0.9, **options | d.some(nesterov=True))
    # Under the usual epsilon, these would blow up the rounding noise of a gradient that should be zero.
    name = d.pick("Adam", "AdamW", "RMSprop")
    own = d.some(momentum=0.5, centered=True) if name == "RMSprop" else d.some(amsgrad=True, beta_1=0.5)
    return call(f"gg.optimizers.{name}", rate, epsilon=0.01, **options | own)


def _compile(d, heads):
    options = {d.pick("metrics", "weighted_metrics"): _bare([head.metrics for head in heads])}
    options |= d.some(loss_weights=[d.pick(0.5, 2) for _ in heads])
    return call("model.compile", _optimizer(d), _bare([x.loss for x in heads]), **options, backend=Code("backend"))


def _data(network, heads, rows):
    """The lines that define `x` and `y`."""
    d, xs, ys = network.dice, {}, []
    for index, (x, kind) in enumerate(network.inputs.items()):
        shape = (rows, *(size or d.randint(2, 5) for size in network.shape(x)[1:]))
        xs[f"in{index}"] = call("values", kind, shape, d.randrange(99))
    for index, head in enumerate(heads):
        shape = (rows, *network.shape(head.tensor)[1:])
        ys.append(call("values", head.kind, Code(f"predicted_shape(model, x, {index})") if None in shape else shape, 0))
    return [f"x = {xs if len(xs) > 1 and d.chance() else _bare(list(xs.values()))}", f"y = {_bare(ys)}"]


def _fit(d, heads, rows):
    """Two steps, as two batches or two epochs."""
    options = {"batch_size": d.pick(rows, 32), "epochs": 2}
    options |= d.some(shuffle=False)
    if rows > 1 and d.chance():
        # The oracle cannot follow a shuffle into batches.
        options = {"batch_size": (rows + 1) // 2, "shuffle": d.chance(0.1)}
    if d.chance(0.25):
        options["sample_weight"] = call("values", "weights", (rows,), 1)
    elif len(heads) == 1 and heads[0].kind in ("labels", "one-hot") and d.chance(0.3):
        options["class_weight"] = {0: 0.5, 1: 2.0}
    if rows > 3 and d.chance(0.15):
        options |= d.pick({"validation_split": 0.25}, {"validation_data": Code("(x, y)")})
    return f"history = {call('model.fit', Code('x'), Code('y'), verbose=0, **options)}"


def gets_mistake(seed):
    """One in three, and never two of a kind in a row."""
    return sum(divmod(seed, len(KINDS))) % 3 == 0


def script(seed):
    d = Dice(seed)
    network, step = Network(d), KINDS[seed % len(KINDS)]
    if step in compositions.KINDS:
        return Script(*compositions.sources(d, step))
    is_chain = step in (*LAYERS, "Embedding", *ON_THE_HOST) and step != "HashedCrossing" and d.chance(0.4)
    heads = None
    # The script then ends with the line that was refused.
    with contextlib.suppress(gg.GgnetError):
        heads = (_sequential if is_chain else _functional)(network, step)
    if heads is None:
        return Script("\n".join(network.lines), "")
    rows = d.pick(1, 2, 3, 4, 4, 6, 6, 8, 9, 18)
    lines = [*network.lines, _compile(d, heads), *_data(network, heads, rows), _fit(d, heads, rows)]
    if has_mistake := gets_mistake(seed):
        lines = mistakes.with_one(d, lines)
    return Script("\n".join(lines[:-1]), lines[-1], has_mistake)
