"""Random expressions of floats and of int32, as source. Each has the shape that its operands share."""

#: From floats to floats, by way of another type.
CASTS = (
    "ops.cast({0}, 'float16') * 3", "ops.cast({0}, 'bfloat16') - {0} / 2", "ops.cast({0} * 1e-5, 'float16') * 1e5",
    "ops.cast(ops.cast({0}, 'bfloat16'), 'float16') ** 2", "ops.cast({0} * 3, 'int32') * {0}",
    "ops.cast(ops.cast({0} * 2, 'int32'), 'bool') + {0}", "{0} * ops.logical_xor({0} > 0.3, {0} > -0.6)",
    "ops.cast(ops.cast({0} * 4, 'int32') % 3, 'float32') + {0}", "ops.argsort({0}, -1) * {0}",
)  # fmt: skip
_FLOATS = (
    "{0} + {1}", "{0} * {1}", "{0} - 0.5 * {1}", "{0} / (2 + ops.cos({1}))", "ops.tanh({0})", "ops.sin({0})",
    "ops.sigmoid({0}) * {1}", "ops.softplus({0})", "ops.gelu({0}, False)", "ops.silu({0})", "ops.erf({0})",
    "ops.exp(-({0}) ** 2)", "ops.log(1.5 + ops.sin({0}))", "ops.sqrt(1 + ({0}) ** 2)", "ops.arctan({0})",
    "ops.softmax({0}, 0)", "ops.log_softmax({0})", "ops.cumsum({0}, -1)", "ops.flip({0}, 0)", "ops.roll({0}, 1, -1)",
    "ops.sort({0}, -1)", "ops.maximum({0}, {1})", "ops.relu({0}) * {1}", "ops.where({0} > 0.2, {0}, {1})",
    "{0} * ops.mean({1})", "{0} * ops.max({1}, -1, True)", "{0} - ops.logsumexp({1}, 0, True)",
    "{0} * ops.var({1}, -1, True)", "ops.tanh({0} @ ops.transpose({1})) @ {1}", "{0} * ops.stop_gradient({1})",
    "ops.take({0}, [2, 0, 0], -1)", "ops.concatenate([{0}[:, 1:], {1}[:, :1]], 1)", "ops.elu({0})",
    "ops.take_along_axis({0}, ops.argsort({1}, -1), -1)", "ops.einsum('ij,kj->ij', {0}, {1})",
)  # fmt: skip
_INTEGERS = (
    "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * 65539 + 16777217", "-{0}", "abs({0})", "ops.maximum({0}, {1})",
    "ops.where({0} > {1}, {0}, 3)", "ops.where({0} - 1 < {0}, {1}, {0})", "ops.sign({0}) * {1}", "ops.square({0})",
    "ops.cast(ops.equal({0}, {1} + 1), 'int32') + {0}", "{0} + ops.sum({1}, -1, True)", "ops.cumsum({0}, -1)",
    "{0} - ops.max({1}, -1, True)", "ops.flip({0}, -1)", "{0} + ops.argmax({1}, -1, True)",
)  # fmt: skip
#: Each of these is hundreds of nodes, and so is left out of models, which are compiled five times.
_DEAR = (
    "{0} // 7", "{0} // -16777217", "{0} % 1000003", "{0} % -9", "{0} // ops.where(abs({1}) < 2, 5, {1})",
    "{0} % ops.where(abs({1}) < 2, 5, {1})", "ops.minimum({0}, 16777217)", "ops.clip({0}, -16777217, 33554433)",
    "ops.bitwise_xor({0}, {1})", "ops.bitwise_and({0}, {1})", "ops.bitwise_or({0}, 16777217)", "ops.bitwise_not({0})",
    "ops.left_shift({0}, 5)", "ops.right_shift({0}, 3)", "{0} + ops.min({1}, -1, True)", "ops.sort({0}, -1)",
    "ops.argsort({0}, -1)", "ops.cast(ops.cast({0} // 256, 'float32'), 'int32')",
)  # fmt: skip


def _expression(d, forms, names, depth):
    if not depth:
        return d.choice(names)
    operands = (_expression(d, forms, names, below) for below in (depth - 1, d.randrange(depth)))
    return f"({d.choice(forms).format(*operands)})"


def floats(d, names, depth):
    """For matrices with three columns."""
    return _expression(d, _FLOATS + CASTS * d.chance(0.3), names, depth)


def integers(d, names, depth):
    return _expression(d, _INTEGERS, names, depth)


def dear_integers(d, names):
    return d.choice(_DEAR).format(*(f"({integers(d, names, d.randint(0, 2))})" for _ in range(2)))
