"""Misuse, long runs, forks and threads. Each runs in its own process, where a signal or a hang fails the test."""

import sys
import textwrap

import pytest

import ggnet as gg
from tests.helpers import python

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and CPU affinity")


def on_path(backend, *code):
    first = f"backend = {backend!r}\ngg.configure(cpu_kernels={gg.configure()['cpu_kernels']})\n"
    return python(first + "\n".join(map(textwrap.dedent, code)), timeout=300).stdout


@pytest.mark.slow
def test_misuse_raises_and_the_model_works_on(backend):
    code = """
        import pytest
        from ggnet.errors import OutOfMemoryError, ShapeError, StateError

        def network(shape, *layers):
            model = gg.Sequential([gg.Input(shape), *layers])
            model.compile("sgd", "mse", backend=backend)
            return model

        model, x, y = mlp(backend=backend), normal(4, 6), normal(4, 3)
        before, closed = model.predict(x), gg.Trainer(model)
        closed.close()
        any_image = network((None, None, 1), L.Conv2D(1, 5), L.GlobalMaxPooling2D())
        any_length = network((None, 1), L.MaxPooling1D(5), L.LSTM(1))
        wide = network((1,), L.RepeatVector(10**6), L.Dense(10**6), L.GlobalMaxPooling1D(), L.Dense(1))
        for error, call in [
            (ShapeError, lambda: model.predict(x[:, :5])),
            (ShapeError, lambda: model.predict(x[None])),
            (ShapeError, lambda: model.fit(x, y[:, :2])),
            (ShapeError, lambda: model.evaluate(x, y[:3])),
            (ShapeError, lambda: model.predict(x[:0])),
            (ShapeError, lambda: model.fit(x[:0], y[:0])),
            (ShapeError, lambda: model.evaluate([], [])),
            (ShapeError, lambda: gg.Trainer(model).step(x[:0], y[:0])),
            (ShapeError, lambda: any_length.predict(np.ones((2, 0, 1)))),
            (ShapeError, lambda: network((4, 4, 1), L.Conv2D(1, 5))),
            (ShapeError, lambda: any_image.predict(np.ones((2, 9, 4, 1)))),
            (ShapeError, lambda: any_image.fit(np.ones((2, 4, 9, 1)), np.ones(2))),
            (ShapeError, lambda: any_length.fit(np.ones((2, 4, 1)), np.ones(2))),
            (StateError, lambda: closed.step(x, y)),
            (StateError, lambda: closed.predict(x)),
            (OutOfMemoryError, lambda: network((10**7,), L.Dense(10**7))),
            (OutOfMemoryError, lambda: wide.predict(np.ones((4, 1)))),
            (OutOfMemoryError, lambda: wide.fit(np.ones((4, 1)), np.ones(4))),
        ]:
            with pytest.raises(error):
                call()
        assert_same(model.predict(x), before)
        print(any_image.predict(np.ones((2, 5, 6, 1))).shape)
    """
    assert on_path(backend, code) == "(2, 1)\n"


#: Prints by how many MB the memory in use grows over the last three of four rounds of `work`.
GROWTH = """
    import os

    def megabytes():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    work()
    start = megabytes()
    work(), work(), work()
    print(megabytes() - start)
"""


@pytest.mark.slow
@needs_linux
def test_memory_levels_off_over_thousands_of_predictions(backend):
    # Keeping every program would take over 100 MB.
    code = """
        model = gg.Sequential([gg.Input((256,)), L.Rescaling(2)]).to(backend)
        x, generator, rounds = normal(600, 256), np.random.default_rng(0), iter(range(4))

        def work():
            for rows in generator.permutation(np.arange(1 + next(rounds), 600, 4)):
                for _ in range(4):
                    model.predict(x[:rows], int(rows))
    """
    assert float(on_path(backend, code, GROWTH)) < 15


@pytest.mark.slow
@needs_linux
def test_memory_levels_off_over_hundreds_of_models_and_snapshots(backend):
    # Each model and each snapshot holds 1 MB of weights, so keeping them would take 300 MB.
    code = """
        def new_model():
            model = gg.Sequential([gg.Input(()), L.Embedding(2**16, 4, trainable=False), L.Dense(3)])
            model.compile("adam", "mse", backend=backend)
            return model

        x, y, lasting = np.arange(2), normal(2, 3), gg.Trainer(new_model())

        def work():
            for _ in range(50):
                new_model().fit(x, y, verbose=0)
                lasting.step(x, y)
                lasting.snapshot().predict(x)
    """
    assert float(on_path(backend, code, GROWTH)) < 15


@pytest.mark.slow
@needs_linux
def test_a_child_forked_while_other_threads_predict_works_or_raises(backend):
    code = """
        import os, signal, threading
        gg.configure(threads=2)
        model, x = mlp(L.Dense(600), L.Dense(600), backend=backend), normal(32, 6)
        expected, done = model.predict(x), threading.Event()

        def keep_busy():
            while not done.wait(1e-4):
                model.predict(x)

        for _ in range(2):
            threading.Thread(target=keep_busy).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(30)
                try:
                    assert_close(model.predict(x), expected)
                    model.fit(x, normal(32, 3), verbose=0)
                    os._exit(0)
                except BaseException as error:
                    os._exit(3 if isinstance(error, gg.errors.BackendError) else 1)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        done.set()
    """
    assert on_path(backend, code).split() == ["0" if backend == "cpu" else "3"] * 5


@pytest.mark.slow
def test_threads_that_train_and_predict_get_the_serial_results(backend):
    code = """
        import copy
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        shared = mlp(backend=backend)
        models = [mlp(L.Dropout(0.2), L.BatchNormalization(), backend=backend) for _ in range(8)]

        def work(model, rows):
            x = normal(rows, 6, seed=rows)
            model.fit(x, shared.predict(x), 4, 2, verbose=0)
            return model.predict(x)

        copies, sizes = copy.deepcopy(models), range(5, 13)
        with ThreadPoolExecutor(8) as pool:
            threaded = list(pool.map(work, models, sizes))
        print(relative(threaded, list(map(work, copies, sizes))))
    """
    assert float(on_path(backend, code)) == 0


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize(("threads", "started"), [("auto", 0), (3, 2)])
def test_on_one_core_no_threads_start_unless_asked_for(threads, started):
    """Threads that wait for one another on one core are what makes the speed collapse."""
    code = f"""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        gg.configure(threads={threads!r})
        model, before = mlp(L.Dense(600), L.Dense(600)), len(os.listdir("/proc/self/task"))
        model.fit(normal(32, 6), normal(32, 3), verbose=0)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert int(python(code).stdout) == started
