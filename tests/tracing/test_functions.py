"""`gg.function`, variables, the tape, loops and branches, and the errors of traced code."""

import copy
import pickle
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.graph.tensor import ancestors
from tests.helpers import assert_close, assert_same, integers, mlp, normal
from tests.layers.cases import ALL

X, Y = normal(8, 6), normal(8, 3, seed=1)


class Pair(NamedTuple):
    first: object
    second: object


def counting(function):
    def counted(*args, **kwargs):
        counted.calls += 1
        return function(*args, **kwargs)

    counted.calls = 0
    return counted


# gg.function


def test_a_function_is_traced_once_per_shapes_and_other_arguments():
    body = counting(lambda x, scale, axis=0: {"sum": ops.sum(x * scale, axis), "pair": Pair(x > 0, axis)})
    function = gg.function(body)
    for scale in (1.0, 2.5, np.float32(3)):
        assert_close(function(X, scale)["sum"], X.sum(0) * scale)
    assert body.calls == 1
    assert function(X, 1.0, axis=1)["pair"].second == 1
    assert_same(function([[1, -2]], 1.0)["pair"].first, np.array([[1, 0]]))
    assert body.calls == 3


def test_integers_stay_exact_and_ids_are_checked():
    assert gg.function(lambda n: n + 1)(np.array(2**24 + 2)) == 2**24 + 3
    with pytest.raises(errors.DataError, match="row 1 has 8"):
        gg.function(lambda ids: ops.take(X, ids, 0))(np.array([0, 8]))


def test_a_function_follows_weights_freezing_and_settings(backend):
    class Scaled(L.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor

    model, optimizer = mlp(Scaled(name="scaled"), backend=backend), gg.optimizers.SGD(0.1)

    @gg.function
    def step(x, y):
        weights = model.trainable_weights
        optimizer.apply(gg.grad(lambda: ops.mean((model(x) - y) ** 2), wrt=weights)(), weights)

    twin = copy.deepcopy(model)
    twin.compile(gg.optimizers.SGD(0.1), "mse")
    changes = [
        lambda model, optimizer: None,
        lambda model, optimizer: model.freeze("hidden"),
        lambda model, optimizer: setattr(model.get_layer("scaled"), "factor", 2.0),
        lambda model, optimizer: setattr(optimizer, "learning_rate", 0.01),
        lambda model, optimizer: setattr(optimizer, "clipnorm", 0.01),
        lambda model, optimizer: model.unfreeze(),
    ]
    for change in changes:
        change(model, optimizer), change(twin, twin.optimizer)
        step(X, Y), gg.Trainer(twin).step(X, Y)
        assert_close(model.get_weights(), twin.get_weights())
    assert model.backend == twin.backend and optimizer.iterations == len(changes)


def test_a_function_is_a_method_and_a_part_of_a_graph_too():
    class Doubler(L.Layer):
        @gg.function
        def double(self, x):
            return 2 * x

        def call(self, x):
            return self.double(x) + 1

    assert_same([Doubler().double(X), Doubler()(X)], [2 * X, 2 * X + 1])


def test_noise_is_new_at_each_call_and_a_generator_repeats_it():
    plain = gg.function(lambda: gg.random.uniform((50,), seed=3))
    assert not np.array_equal(plain(), plain())
    first, second = gg.random.SeedGenerator(5), gg.random.SeedGenerator(5)
    twice = gg.function(lambda: [gg.random.normal((50,), seed=first) for _ in range(2)])
    draws = [*twice(), *twice()]
    assert_same(draws, [gg.random.normal((50,), seed=second) for _ in range(4)])
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.5
    assert_same(gg.random.uniform((3,), seed=pickle.loads(pickle.dumps(first))), gg.random.uniform((3,), seed=second))


# Variables


def test_a_variable_outside_a_trace_is_like_an_array():
    v = gg.Variable([1.0, 2.0], name="v")
    v.assign(v * 2 - 1), v.assign_add([1, 1]), v.assign_sub(v[0])
    assert (v.numpy().tolist(), (v > 1).tolist(), float(gg.Variable(3))) == ([0, 2], [False, True], 3)
    assert_same(gg.Variable("ones", (2, 1)).numpy(), np.ones((2, 1)))
    assert isinstance(mlp().weights[0], gg.Variable)


def test_assignments_hold_from_their_line_on(backend):
    a, b, count = gg.Variable(1.0), gg.Variable(2.0), gg.Variable(2**24 - 3, dtype="int32")

    @gg.function(backend=backend)
    def swap():
        before = [a + 0, ops.convert_to_tensor(a), ops.reshape(ops.reshape(a, (1,)), ())]
        a.assign(b)
        b.assign(before[0])
        count.assign_add(1)
        return [*before, a, count]

    assert [y.item() for y in swap()] == [1, 1, 1, 2, 2**24 - 2]
    assert [y.item() for y in swap()] == [2, 2, 2, 1, 2**24 - 1]
    with pytest.raises(errors.DataError, match="int32 variable"):
        swap()
    assert (float(a), float(b), count.numpy().dtype) == (1, 2, np.int32)


def test_a_value_that_is_not_finite_is_not_assigned(backend):
    a, b, mean, noise = gg.Variable(1.0), gg.Variable(1.0), gg.metrics.Mean(), gg.random.SeedGenerator(0)

    @gg.function(backend=backend)
    def step(x):
        a.assign_add(1), b.assign(ops.log(x)), mean.update_state(x)
        return gg.random.uniform((), seed=noise)

    with pytest.raises(errors.NonFiniteError, match="nothing was changed"):
        step(-1.0)
    assert (float(a), float(b), mean.result()) == (1, 1, 0)
    assert step(1.0) == gg.random.uniform((), seed=gg.random.SeedGenerator(0))


def test_a_layer_holds_the_variables_in_its_attributes(tmp_path):
    class Own(L.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.scales, self.calls = [gg.Variable(2.0), gg.Variable(1.0)], gg.Variable(0, dtype="int32")

        def call(self, x):
            self.calls.assign_add(1)
            return x * self.scales[0] + self.scales[1]

    model = mlp(own := Own())
    model.fit(X, Y, 4, verbose=0)
    assert (len(own.trainable_weights), int(own.calls)) == (2, 2) and float(own.scales[0]) != 2
    model.save(tmp_path / "m.gguf")
    for twin in (gg.load_model(tmp_path / "m.gguf", {"Own": Own}), copy.deepcopy(model)):
        assert_same(twin.get_weights(), model.get_weights())
    assert model.freeze(own.name) and not own.trainable_weights


@pytest.mark.parametrize("name", ALL)
def test_every_layer_reads_the_weights_that_were_just_assigned(name):
    model, x = ALL[name].build(gg), ALL[name].inputs()
    new = [np.abs(w) * 0.5 + 0.1 for w in model.get_weights()]

    @gg.function
    def changed(x):
        for weight, value in zip(model.weights, new, strict=True):
            weight.assign(value)
        return model(x)

    assert_close(changed(x), model.predict(x))


# Derivatives


def test_the_forms_of_wrt():
    def f(a, b):
        return ops.sum(a["x"] * b**2), "aux"

    (value, aux), (by_a, by_b) = gg.value_and_grad(f, (0, 1), has_aux=True)({"x": X, "unused": Y}, 3)
    assert aux == "aux"
    assert_close([value, by_a["x"], by_a["unused"], by_b], [9 * X.sum(), 9 + 0 * X, 0 * Y, 6 * X.sum()])
    model = mlp()
    gradients = gg.grad(lambda x, y: ops.mean((model(x) - y) ** 2), wrt=model.trainable_weights)(X, Y)
    assert_close(gradients, list(gg.Trainer(model).gradients(X, Y).values()))


TRANSFORMS = {
    "grad": lambda T, m, f: lambda x: T.grad(lambda x: m.sum(f(x) ** 2))(x),
    "jvp": lambda T, m, f: lambda x: T.jvp(f, (x,), (m.cos(x),))[1],
    "vjp": lambda T, m, f: lambda x: (gg.vjp(f, (x,), x)[1] if T is gg else jax.vjp(f, x)[1](x))[0],
    "vmap": lambda T, m, f: lambda x: m.sum(T.vmap(f, 1, 1)(m.stack([x, x / 2], 1)), 1),
    "function": lambda T, m, f: gg.function(f) if T is gg else f,
    "scan": lambda T, m, f: lambda x: (ops if T is gg else jax.lax).scan(lambda c, _: (f(c) / 2, None), x, None, 2)[0],
    "cond": lambda T, m, f: lambda x: (ops if T is gg else jax.lax).cond(x[0] > 0.1, lambda: f(x), lambda: -x),
}


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(TRANSFORMS)), min_size=2, max_size=3))
def test_transforms_nest_in_any_order(names):
    results = []
    for T, m in ((gg, ops), (jax, jnp)):

        def function(x, m=m):
            return m.tanh(x @ normal(3, 3)) * m.sum(x * x)

        for name in names:
            function = TRANSFORMS[name](T, m, function)
        results.append((gg.function if T is gg else jax.jit)(function)(np.float32([0.3, -0.5, 0.4])))
    assert_close(*results, 1e-4)


def test_vmap_does_not_loop_over_rows():
    model, sizes = mlp(L.LayerNormalization()), []

    @gg.function
    def per_row(x):
        gradients = gg.vmap(gg.grad(lambda row: ops.sum(model(row[None]) ** 2), wrt=model.weights))(x)
        sizes.append(len(ancestors(gradients)))
        return gradients

    whole = gg.grad(lambda: ops.sum(model(X) ** 2), wrt=model.weights)()
    assert_close([g.sum(0) for g in per_row(X)], whole)
    per_row(normal(500, 6))
    assert sizes[0] == sizes[1]


def test_each_row_and_each_step_has_noise_of_its_own():
    def noisy(x):
        return L.Dropout(0.5)(x, training=True) + gg.random.uniform(x.shape)

    for draws in (gg.vmap(noisy)(np.ones((4, 200))), ops.scan(lambda c, x: (c, noisy(x)), 0.0, np.ones((4, 200)))[1]):
        assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.3


def test_a_custom_gradient_leaves_the_gradient_of_weights_alone():
    weight = gg.Variable(3.0)

    @ops.custom_gradient
    def reversed_product(x):
        return x * weight, lambda *args, upstream: -upstream

    assert gg.grad(reversed_product)(2.0) == -1
    assert gg.grad(reversed_product, wrt=weight)(2.0) == 2


def test_a_tape_is_tensorflow_s():
    w, unused = gg.Variable(2.0), gg.Variable(1.0)

    @gg.function
    def gradients(x):
        before, image = w * w, ops.reshape(x, (2, 2))
        with gg.GradientTape() as outer:
            with gg.GradientTape() as inner:
                inner.watch(image)
                with inner.stop_recording():
                    constant = image * 5
                cubes = ops.reshape(image, -1) ** 3 * w + ops.reshape(constant, -1)
            slopes = inner.gradient(cubes, image)
            loss = ops.sum(slopes) + before * w
        w.assign(10)
        with gg.GradientTape() as later:
            square = w * w
        return slopes, outer.gradient(loss, {"w": w, "unused": unused}), later.gradient(square, [w])

    x = np.float32([1, 2, 3, 4])
    slopes, by_name, (after,) = gradients(x)
    assert_close([slopes.ravel(), by_name["w"], after], [6 * x**2, np.array(3 * (x**2).sum() + 4), np.array(20)])
    assert by_name["unused"] is None


def test_a_tape_s_jacobians():
    kernel = normal(6, 3, seed=2)

    @gg.function
    def jacobians(x):
        with gg.GradientTape() as tape:
            y = ops.tanh(x @ kernel)
        return tape.jacobian(y, x), tape.batch_jacobian(y, x)

    plain = jax.jacobian(lambda x: jnp.tanh(x @ kernel))
    assert_close(jacobians(X), [plain(X), jax.vmap(plain)(X)])


# Loops and branches


def test_remainders_are_python_s(backend):
    a, b = np.meshgrid([0, 1, 6, 7, -7, 49, 2**24 + 1, 2**31 - 1, 1 - 2**31], [1, 3, -3, 7, 49, 2**20 + 1])
    both = gg.function(lambda a, b: [a // b, a % b], backend=backend)
    assert_same(both(a, b), [a // b, a % b])
    assert_same(both(a[:, :6] / 2, b[:, :6] * 1.0), np.divmod(a[:, :6] / 2, b[:, :6]))


def test_lists_of_tensors_are_stacked_and_integer_sequences_stay_exact():
    assert_close(gg.function(lambda x: ops.sum([x, 2 * x, 1.0]) + ops.sum([]))(2.0), np.array(7))
    assert ops.scan(lambda c, n: (c, n + 1), None, np.array([2**24]))[1] == 2**24 + 1


def test_a_scan_s_body_is_traced_once():
    body = counting(lambda carry, x: (carry + x, carry))
    last, totals = ops.scan(body, 0.0, np.ones(1000))
    assert (body.calls, last, totals[-1]) == (1, 1000, 999)
    assert ops.fori_loop(5, 5, body, 7.0) == 7
    assert ops.fori_loop(0, 40, lambda i, n: n + i * 1_000_001, np.int32(0)) == 780_000_780


def test_loops_and_branches_carry_assignments_metrics_and_losses(backend):
    total, odd, mean = gg.Variable(0.0), gg.Variable(0, dtype="int32"), gg.metrics.Mean()

    @gg.function(backend=backend)
    def run(xs):
        def visit(_, x):
            total.assign_add(x)
            ops.cond(x > 0, lambda: odd.assign_add(1), lambda: mean.update_state(x))
            return None, total

        return ops.scan(visit, None, xs)[1], mean.result() * 2

    x = X.ravel()
    totals, doubled = run(x)
    assert_close([totals, doubled, np.array(mean.result())], [x.cumsum(), 2 * x[x <= 0].mean(), x[x <= 0].mean()])
    assert int(odd) == (x > 0).sum()


@pytest.mark.parametrize("order", ["plain loop", "loop plain", "plain plain", "branch plain loop"])
def test_every_update_of_a_metric_counts_over_hundreds_of_runs(order, backend):
    total = gg.metrics.Sum()
    updates = {
        "plain": total.update_state,
        "loop": lambda x: ops.fori_loop(0, 3, lambda i, _: total.update_state(x[i]), None),
        "branch": lambda x: ops.cond(x[0] > 0, lambda: total.update_state(x[0]), lambda: None),
    }
    run, rows = gg.function(lambda x: [updates[name](x) for name in order.split()], backend=backend), normal(300, 3) + 1
    for x in rows:
        run(x)
    sums = {"plain": rows.sum(), "loop": rows.sum(), "branch": rows[:, 0].clip(0).sum()}
    assert_close(np.array(total.result()), sum(sums[name] for name in order.split()))


def test_no_gradient_passes_an_assignment_in_a_loop_or_a_branch():
    v = gg.Variable(0.0)

    def through(x):
        v.assign(x * x)
        return v * x

    for wrapped in (
        through,
        lambda x: ops.fori_loop(0, 1, lambda _, x: through(x), x),
        lambda x: ops.cond(x > 0, lambda: through(x), lambda: x),
    ):
        assert gg.grad(wrapped)(3.0) == 9


def test_the_branch_that_is_not_taken_does_no_harm(backend):
    def safe(x, index):
        return ops.cond(x > 0, lambda: ops.log(x) * ops.take(Y[0], index), lambda: x * x)

    slopes = gg.function(gg.vmap(gg.grad(safe)), backend=backend)(np.array([0.0, -1.0, 2.0]), np.array([99, -5, 1]))
    assert_close(slopes, np.array([0, -2, Y[0, 1] / 2]))


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}, {"weight_decay": 0.1}])
def test_an_optimizer_counts_its_steps_in_loops_and_branches(options):
    def optimizer():
        return gg.optimizers.Adam(gg.optimizers.schedules.ExponentialDecay(0.1, 1, 0.8), **options)

    (w, ours), (v, plain) = ((gg.Variable([1.0, 2.0]), optimizer()) for _ in range(2))

    @gg.function
    def steps(xs):
        ops.fori_loop(0, 6, lambda i, _: ops.cond(xs[i] > 0, lambda: ours.apply([w * xs[i]], [w]), lambda: None), None)
        return ours.iterations, ours.learning_rate

    for xs in X[:3]:
        counts = steps(xs)
        for x in xs[xs > 0]:
            plain.apply_gradients([(v * x, v)])
        assert_close([w.numpy(), *counts], [v.numpy(), np.array(plain.iterations), np.array(plain.learning_rate)])


@pytest.mark.parametrize("length", [1, 2, 13, 16, 17, 50])
def test_gated_delta_at_the_ends_of_its_range(length, backend):
    """Keys that are all alike, decays of 0 and 1, and a beta of up to 2."""
    k = np.ones((1, length, 1, 4)) / 2
    q, v, state = normal(1, length, 1, 4), normal(1, length, 2, 3), normal(1, 2, 3, 4)
    g, beta = (integers(9, 1, length, 2) > 0) * 1.0, integers(3, 1, length, 2, seed=1) * 1.0
    ours, ys = gg.function(ops.gated_delta, backend=backend)(q, k, v, g, beta, state), []
    for t in range(length):
        state = g[:, t, :, None, None] * state
        state = state + (beta[:, t, :, None] * (v[:, t] - state @ k[0, t, 0]))[..., None] * k[0, t, 0]
        ys.append(state @ q[0, t, 0])
    assert_close(ours, [np.stack(ys, 1), state])


# Mistakes


def kept_tensor():
    kept = []
    gg.function(lambda x: kept.append(x * 2))(X)
    return kept[0]


def taped(function):
    @gg.function
    def run(x):
        with gg.GradientTape() as tape:
            y = x * WEIGHT
        return function(tape, y)

    return run(X)


WEIGHT, KEPT = gg.Variable(1.0), kept_tensor()
MISTAKES = [
    (lambda: gg.function(lambda x: 1 if ops.sum(x) > 1 else 0)(X), "gg.ops.cond"),
    (lambda: gg.function(lambda x: float(x))(1.0), "no Python number"),
    (lambda: gg.function(lambda x: float(WEIGHT))(1.0), "no Python number"),
    (lambda: gg.function(lambda x: x.item())(1.0), "no Python number"),
    (lambda: gg.function(lambda x: np.asarray(x))(X), "no value for NumPy"),
    (lambda: gg.function(lambda x: np.mean(x))(X), "no value for NumPy"),
    (lambda: gg.function(lambda x: np.exp(x))(X), "no value for NumPy"),
    (lambda: gg.function(lambda x: x.numpy())(X), "no value for NumPy"),
    (lambda: gg.function(lambda x: f"{x:.3f}")(1.0), "no Python number"),
    (lambda: gg.function(lambda n: range(n))(np.array(3)), "no Python integer"),
    (lambda: np.asarray(kept_tensor()), "beyond its trace"),
    (lambda: ops.sum(kept_tensor()), "beyond its trace"),
    (lambda: gg.function(lambda x: x + KEPT)(X), "beyond its trace"),
    (lambda: WEIGHT.assign(kept_tensor()), "beyond its trace"),
    (lambda: gg.function(lambda x, out=[]: [gg.vmap(out.append)(x), out])(X), "beyond its trace"),
    (lambda: gg.GradientTape().__enter__(), "@gg.function"),
    (lambda: gg.grad(ops.sin)(X), r"scalar, got the shape \(8, 6\)"),
    (lambda: gg.grad(lambda x: (ops.sum(x), x))(X), "has_aux=True"),
    (lambda: gg.grad(ops.sum, wrt=1)(X), "wrt=1"),
    (lambda: gg.grad(ops.sum, wrt=[])(X), "Build the model first"),
    (lambda: taped(lambda tape, y: tape.gradient(y, WEIGHT)), "gg.ops.mean"),
    (lambda: taped(lambda tape, y: tape.gradient(ops.sum(y), WEIGHT)), "outside the tape"),
    (lambda: taped(lambda tape, y: tape.watch(X)), "convert_to_tensor"),
    (lambda: gg.jvp(ops.sin, (X,), (Y,)), "`tangents` must have the shapes"),
    (lambda: gg.vjp(ops.sin, (X,), Y), "`cotangent` must have the shapes"),
    (lambda: gg.vmap(ops.add)(X, X[:3]), r"sizes \[3, 8\]"),
    (lambda: gg.vmap(ops.add, (0,))(X, X), "not nested like"),
    (lambda: gg.vmap(ops.sin, 0, None)(X), "differs from row to row"),
    (lambda: gg.vmap(WEIGHT.assign)(X[0]), "assign outside"),
    (lambda: ops.scan(lambda c, x: (x, x), 0.0, X), "same shapes"),
    (lambda: ops.scan(lambda c, x: c, 0.0, X), r"\(carry, y\)"),
    (lambda: ops.scan(lambda c, x: (c / 2, x), np.int32(1), X), "int32 and becomes float32"),
    (lambda: gg.function(lambda n: ops.fori_loop(0, n, print, 0))(np.array(3)), "Python integers"),
    (lambda: gg.function(lambda x: ops.cond(x > 0, lambda: x, lambda: X))(1.0), "same shapes"),
    (lambda: ops.custom_gradient(ops.sin)(X), r"\(output, grad\)"),
    (lambda: ops.custom_gradient(lambda x: (x, ops.sum))(X), "one gradient for each"),
    (lambda: gg.function(lambda x: L.Dense(2)(x))(X), "never in `call`"),
    (lambda: gg.function(lambda: gg.Variable(1.0))(), "Make it once"),
    (lambda: gg.optimizers.SGD().apply([X], [WEIGHT]), "and its gradient"),
    (lambda: gg.optimizers.SGD().apply([None], [WEIGHT]), "no gradient"),
]


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES)
def test_an_error_shows_the_user_s_line_and_says_what_to_write(mistake, advice):
    with pytest.raises(gg.GgnetError, match=advice) as caught:
        mistake()
    assert re.search(rf'test_functions.py", line {mistake.__code__.co_firstlineno}\n +\(lambda', str(caught.value))
    assert float(WEIGHT) == 1


def test_a_loop_past_the_limit_is_refused_at_once():
    with pytest.raises(errors.ShapeError, match="past the limit"):
        ops.fori_loop(0, 10**9, lambda i, x: x + gg.random.uniform(()), 0.0)
