"""Views, the planner, assignments, threads and forks."""

import itertools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import layers as L
from ggnet.backend import devices, program
from ggnet.backend.cpu import kernels
from ggnet.backend.planner import Arenas
from ggnet.backend.program import Program
from ggnet.base import machine
from ggnet.graph import autodiff, nn, primitives
from ggnet.graph import functions as f
from ggnet.graph.tensor import placeholder
from ggnet.graph.variable import Variable
from ggnet.networks.runtime import runtime_of
from ggnet.tracing.function import Cache
from tests.helpers import assert_close, assert_same, mlp, normal, python, value_and_gradients


@pytest.mark.slow
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(use_true_random=True))
def test_chains_of_views_equal_numpy(backend, shape, random):
    moves, probe = [], np.zeros(shape)
    for _ in range(6):
        rank, sizes = probe.ndim, probe.shape
        divisor = random.choice([n for n in range(1, probe.size + 1) if probe.size % n == 0])
        key = tuple(slice(random.randrange(size), None, random.choice([1, 1, 2, -1])) for size in sizes)
        order, axis = random.sample(range(rank), rank), random.randrange(rank)
        move = random.choice(
            [
                lambda m, x, order=order: m.transpose(x, order),
                lambda m, x, divisor=divisor: m.reshape(x, (divisor, -1)),
                lambda m, x, key=key: x[key],
                lambda m, x, sizes=sizes: m.broadcast_to(x, (2, *sizes)),
                lambda m, x, axis=axis: m.concatenate([x, m.tanh(x)], axis),
                lambda m, x, axis=axis: x - m.sum(x, axis, keepdims=True) * 0.3,
                lambda m, x: x @ m.reshape(x, (-1, x.shape[-1]))[0, :, None] + x,
            ]
        )
        moves.append(move)
        probe = move(np, probe)

    def chain(m, x):
        for move in moves:
            x = move(m, x)
        return x

    x = normal(*shape) / 2
    assert_close(value_and_gradients(lambda x: chain(f, x), [x], backend)[0], [chain(np, x.astype(float))], 1e-4)


@given(st.lists(st.tuples(st.integers(1, 900), st.booleans()), max_size=60), st.integers(500, 5000))
def test_live_blocks_never_overlap(requests, limit):
    arenas, live = Arenas(limit), []
    for size, frees in requests:
        if frees and live:
            arenas.give_back(*live.pop(size % len(live)))
        live.append((arenas.take(size), size))
        for (place, length), (following, _) in itertools.pairwise(sorted(live)):
            assert place.arena < following.arena or place.offset + length <= following.offset
        assert all(place.offset + length <= arenas.sizes[place.arena] <= max(limit, 960) for place, length in live)


def test_memory_is_reused():
    x = y = placeholder((1000, 100))
    for _ in range(50):
        y = f.transpose(f.tanh(y) + 1)
    program = Program(devices.CPU, [x], [y])
    assert program.nbytes + 4 * sum(program._needs) <= 4.1 * 4 * x.size


def test_a_program_can_span_several_buffers(backend, monkeypatch):
    model = mlp(L.Dense(70), L.BatchNormalization())
    x, y = normal(20, 6), normal(20, 3)
    expected = gg.Trainer(gg.Trainer(model).snapshot()).gradients(x, y)
    monkeypatch.setattr(devices.choose(backend), "buffer_limit", 256)
    trainer = gg.Trainer(model.to(backend))
    assert_close(trainer.gradients(x, y), expected, 1e-4)
    assert len(trainer._measurement.program._needs) > 2


@pytest.mark.parametrize("defers", [False, True])
def test_assignments_all_see_the_old_values(backend, defers):
    start = [normal(5, 5, seed=seed) for seed in range(4)]
    a, b, c, d = variables = [Variable.of(value) for value in start]
    updates = {a: b, b: f.transpose(a), c: f.add(c, 1), d: f.transpose(d) + d}
    program = Program(devices.choose(backend), [], [f.multiply(a, 2) + c], updates, defers)
    program.run()
    if defers:
        assert_same([x.numpy() for x in variables], start)
        program.commit()
    assert_close(program.outputs, [2 * start[0] + start[2]])
    assert_close([x.numpy() for x in variables], [start[1], start[0].T, start[2] + 1, start[3] + start[3].T])


def test_state_persists_and_is_written_at_run_time_offsets(backend):
    device, table, position = devices.choose(backend), Variable.zeros((6, 3)), Variable.zeros(())
    rows = placeholder((2, 3))
    updated = primitives.put_rows(table, f.add(position, np.arange(2)), rows)
    program = Program(device, [rows], [f.sum(updated, 0)], {table: updated, position: f.add(position, 2)})
    data = normal(6, 3)
    for end in (2, 4, 6):
        program.inputs[0][...] = data[end - 2 : end]
        program.run()
        assert_close(program.outputs[0], data[:end].sum(0))
    assert_same(table.numpy(), data)


def test_a_repeated_expression_is_computed_once():
    x = placeholder((4, 4))
    assert len(Program(devices.CPU, [x], [f.tanh(x @ x) + f.tanh(x @ x)])._instructions) <= 4


def test_the_cache_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(Cache, "MOST_FUNCTIONS", 24)
    model = mlp()
    for rows in range(1, 80):
        model.predict(normal(rows, 6), rows)
    assert len(runtime_of(model).functions._entries) == 24
    monkeypatch.setattr(Cache, "MOST_BYTES", 1000)
    model.predict(normal(99, 6), 99)
    assert len(runtime_of(model).functions._entries) == Cache.ALWAYS_KEPT


def test_one_clean_batch_takes_the_short_way(monkeypatch):
    model, x = mlp(), normal(3, 6)
    expected = model.predict(x)
    monkeypatch.setattr("ggnet.networks.prediction.ArrayFeed", None)
    assert_same(model.predict(x), expected)


def test_threads_get_the_serial_results(backend):
    model = mlp(L.Dense(200), backend=backend)
    batches = [normal(1 + seed % 3 * 20, 6, seed=seed) for seed in range(48)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(model.predict, batches)), [model.predict(x) for x in batches])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_works_or_raises(backend):
    code = f"""
        import os
        from ggnet.backend.process import Process
        gg.configure(threads=2, cpu_kernels={gg.configure()["cpu_kernels"]})
        model, x = mlp(L.Dense(600), L.Dense(600), backend={backend!r}), normal(32, 6)
        expected = model.predict(x)
        for _ in range(20):
            if not (child := os.fork()):
                break
            assert not os.wait()[1]
        if not child:
            # As on a system with no OpenMP, the kernels start threads again.
            Process.lost_threads &= not gg.configure()["cpu_kernels"]
            try:
                assert_close(model.predict(x), expected)
                print("works", flush=True)
            except gg.errors.BackendError as error:
                print(error, flush=True)
            os._exit(0)
        assert_same(model.predict(x), expected)
    """
    assert ("works" if backend == "cpu" else "spawn") in python(code, timeout=120).stdout


@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({"cpu.max": "max 100000"}, "", 16),
        ({"cpu.max": "350000 100000"}, "", 3),
        ({"cpu.max": "50000 100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 16),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, "", 2),
        ({}, "4", 4),
    ],
)
def test_the_thread_count_follows_affinity_quota_and_worker_pools(files, variable, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert gg.configure()["threads"] == expected


def test_without_bf16_ggnet_says_so_once_and_stays_exact(monkeypatch):
    monkeypatch.setattr(kernels.library(), "has_bf16", False)
    program._say_no_bf16.cache_clear()
    model, x = mlp(L.Dense(64), L.Dense(64)), normal(64, 6)
    expected = model.predict(x, 64)
    gg.configure(matmul_precision="bf16")
    with pytest.warns(UserWarning, match="stay in float32") as caught:
        assert_same(model.predict(x, 64), expected)
        model.fit(x, normal(64, 3), verbose=0)
    assert len(caught) == 1


@pytest.mark.slow
def test_far_more_threads_than_cores_copy_no_weights_and_give_the_same():
    code = """
        import threading
        from ggnet.networks.runtime import runtime_of
        # The least that Python allows.
        threading.stack_size(32768)
        x, y, found = normal(64, 20, 32), normal(64, 3), []
        model = gg.Sequential([gg.Input((20, 32)), L.LSTM(512), L.Dense(3)])
        model.compile("sgd", "mse")
        for threads in (1, 64):
            gg.configure(threads=threads)
            gradients = gg.Trainer(model).gradients(x, y)
            (function,) = runtime_of(model).functions._entries.values()
            found.append((gradients, sum(function.program._needs)))
        assert_close(found[1][0], found[0][0])
        # Under 1 MB for each thread, where a copy of the recurrent kernel would take 4.
        assert 4 * (found[1][1] - found[0][1]) < 64 << 20
    """
    python(code, timeout=120)


def test_attention_takes_memory_in_proportion_to_its_length():
    def floats(length):
        q = placeholder((1, 2, length, 16))
        y = nn.attend(q, q, q, 0.25, [], f.arange(length, dtype="float32"), None)
        return sum(Program(devices.CPU, [q], autodiff.gradients(y * y, [q]))._needs)

    assert floats(4096) < 8.5 * floats(512)


def test_without_the_kernels_ggnet_warns_once_and_trains():
    code = """
        from ggnet.backend.cpu import kernels
        kernels._open = lambda *_: None
        print(*(mlp().fit(normal(9, 6), normal(9, 3), verbose=0).history["loss"][0] for _ in range(2)))
    """
    done = python(code, PYTHONWARNINGS="always", GGNET_KERNELS="")
    assert done.stderr.count("portable path") == 1
    assert all(math.isfinite(float(loss)) for loss in done.stdout.split())


def test_kernels_built_from_another_header_are_refused(monkeypatch):
    monkeypatch.setattr(kernels.zlib, "crc32", lambda _: 0)
    assert kernels._open("baseline", "baseline") is None


def test_heavy_libraries_load_on_first_use():
    code = """
        mlp().fit(normal(9, 6), normal(9, 3), verbose=0)
        print([name for name in ("pandas", "gguf", "tqdm", "cloudpickle") if name in sys.modules])
    """
    assert python(code).stdout == "[]\n"
