"""Random nests of transforms, loops and branches. Each level is a function of two matrices that gives a third."""

import re

from tests.fuzz import expressions
from tests.fuzz.arguments import call

#: Bodies of a function of `x` and `w`, around the level below, `f`. Inner functions close over `x` and `w`, which
#: shows a derivative that mistakes one level's variable for another's.
_BODIES = {
    "grad": ["return gg.grad(lambda a: ops.sum(ops.sin(f(a, w)) * x))(x)"],
    "value_and_grad": [
        "value, (dx, dw) = gg.value_and_grad(lambda a, b: ops.mean(f(a, b) * w), (0, 1))(x, w)\n"
        "return dx + dw * ops.cos(value)",
        "(value, aux), dw = gg.value_and_grad(lambda a, b: (ops.mean(f(a, b)), b * x), 1, has_aux=True)(x, w)\n"
        "return dw * aux + value",
    ],
    "jvp": [
        "y, dy = gg.jvp(f, (x, w), (ops.cos(w), x))\nreturn ops.sin(y) + dy / 2",
        "return gg.jvp(lambda a: f(a, x), (w,), (x,))[1]",
    ],
    "vjp": ["y, (dx, dw) = gg.vjp(f, (x, w), ops.cos(x))\nreturn ops.sin(y) + dx / 2 - dw / 3"],
    "vmap": [
        "ys = gg.vmap(f)(ops.stack([x, w]), ops.stack([w, -x]))\nreturn ys[0] - ys[1] / 2",
        "ys = gg.vmap(f, (None, 2), 1)(x, ops.stack([w, x * w, -w], 2))\nreturn ys[:, 0] + ys[:, 1] / 2 - ys[:, 2] / 3",
        "return ops.mean(ops.vectorized_map(lambda a: f(a, w), ops.stack([x, x * w])), 0)",
    ],
    "function": ["return gg.function(f)(w, x)", "return gg.function(lambda a: f(a, w))(x)"],
    "recomputed": ["return gg.remat(f)(x, w) * x", "return gg.remat(lambda a: f(x, a))(w)"],
    "tape": [
        "a = x * 0.9\nwith gg.GradientTape() as tape:\n    tape.watch(a)\n    y = f(a, w) * a\n"
        "return tape.gradient(y, a)",
        "a = w + 0.1\nwith gg.GradientTape() as tape:\n    tape.watch(a)\n    y = ops.mean(f(x, a) * a, 1)\n"
        "jacobian = tape.jacobian(y, a)\nreturn jacobian[0] - jacobian[-1] / 2",
    ],
    "scan": [
        "last, ys = ops.scan(lambda c, a: (ops.tanh(f(c, a)), c * a), x, ops.stack([w, -x]))\nreturn last + ys[1]",
        "last, ys = ops.scan(lambda c, a: (c * a, f(c, w)), w, ops.stack([x, w]), reverse=True)\nreturn last + ys[0]",
    ],
    "loop": [
        "return ops.fori_loop(1, 3, lambda i, a: ops.sin(f(a, w) / i), x)",
        "return ops.while_loop(lambda a: ops.sum(a) > -0.3, lambda a: ops.sin(f(a, w)) - 0.2, x, 2)",
        "return ops.mean(ops.map(lambda a: f(a, w), ops.stack([x, w * x])), 0)",
    ],
    "cond": [
        "return ops.cond(x[0, 0] > 0.1, lambda: f(x, w), lambda: x * w)",
        # The branch that is not taken gives NaN.
        "return ops.cond(w[0, 1] > 0, lambda: f(x, w) * ops.sqrt(w[0, 1]), lambda: x * ops.log(-w[0, 1]))",
        "return ops.switch(ops.argmax(x[0]), [f, ops.multiply, lambda a, b: f(b, a)], x, w)",
    ],
}
KINDS = *_BODIES, "integers"
#: Each keeps the shape (1, rows, 3). Their gradients are written by hand, and here are differentiated again.
_LAYERS = (
    "L.Dense(3, 'tanh')", "L.Dense(3, 'gelu', lora_rank=1)", "L.LayerNormalization(epsilon=0.1)",
    "L.RMSNormalization(epsilon=0.1)", "L.GroupNormalization(1)", "L.Conv1D(3, 2, padding='causal')",
    "L.DepthwiseConv1D(2, padding='same')", "L.Conv1DTranspose(3, 2, padding='same')",
    "L.MaxPooling1D(2, 1, 'same')", "L.AveragePooling1D(2, 1, 'same')", "L.SimpleRNN(3, return_sequences=True)",
    "L.GRU(3, return_sequences=True)", "L.LSTM(3, return_sequences=True)", "L.TransformerBlock(1, 2, causal=True)",
)  # fmt: skip


def _definition(name, body):
    return "\n    ".join([f"def {name}(x, w):", *body.splitlines()])


def _nest(d, outermost, shape):
    """Definitions, and an expression that uses them."""
    lines, body = [], expressions.floats(d, ["x", "w"], 2)
    if has_layer := d.chance(0.3):
        lines += [f"layer = {d.choice(_LAYERS)}", f"layer(gg.Input({shape}))"]
        body = f"layer({body}[None])[0]"
    lines.append(_definition("f0", f"return {body} * ops.cos(x - w)"))
    # The gradient by a layer's weights is a level too.
    levels = [*d.choices(list(_BODIES), k=d.pick(1, 1, 2) - has_layer), outermost]
    for level, name in enumerate(levels):
        lines.append(_definition(f"f{level + 1}", re.sub(r"\bf\b", f"f{level}", d.choice(_BODIES[name]))))
    y = f"f{len(levels)}(x, w)"
    return lines, f"gg.value_and_grad(lambda: ops.sum(ops.sin({y})), layer.trainable_weights)()" if has_layer else y


def sources(d, kind):
    """The two parts of a script."""
    shape, seed, data = (d.pick(1, 2, 2, 4), 3), d.randrange(9999), "int32" if kind == "integers" else "numbers"
    lines, result = ([], expressions.dear_integers(d, ["x", "w"])) if kind == "integers" else _nest(d, kind, shape)
    lines += [f"{name} = {call('values', data, shape, seed + n)}" for n, name in enumerate("xw")]
    return "\n".join(lines), f"results = gg.function(lambda x, w: {result}, backend=backend)(x, w)"
