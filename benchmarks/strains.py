"""What a steady loop on a quiet machine does not show: busy neighbours, changing shapes, and extreme sizes."""

import functools
import itertools
import subprocess
import sys

import numpy as np

from benchmarks.frameworks import CONTENDERS, Ggnet
from benchmarks.report import peak_kilobytes, race, row, table, timed, verdict
from benchmarks.workloads import ALL, CLASSES


def _busy_neighbour(options):
    table("beside one busy process", "alone, ms", "beside it, ms", "ratio", "goal")
    for name in ("tiny", "mlp", "cnn", "transformer"):
        model, data = Ggnet(ALL[name], options.threads), ALL[name].data(4)
        run = functools.partial(model.epoch, *data)
        run()
        alone = timed(run, 100)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = timed(run, 100)
            finally:
                neighbour.kill()
        row(f"four steps of {name}", 1000 * alone, 1000 * beside, *verdict(beside / alone, 3, at_most=True))


def _new_lengths(options):
    import ggnet as gg

    table("LSTM 128, batches of 64", "one length, ms/step", "each new", "ratio", "each seen before", "ratio", "goal")
    x, y = ALL["lstm"]._replace(shape=(400, 32)).data(1)
    for middle, rate in itertools.product((100, 300), (0, 0.2)):
        layers = gg.layers.LSTM(128, recurrent_dropout=rate), gg.layers.Dense(CLASSES, "softmax")
        model = gg.Sequential([gg.Input((None, 32)), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")

        def step_time(lengths, model=model):
            return 1000 * timed(lambda: [model.train_on_batch(x[:, :n], y) for n in lengths]) / len(lengths)

        step_time([middle])
        varied = middle + np.random.default_rng(0).permutation([*range(-10, 0), *range(1, 11)])
        same, new, seen = map(step_time, ([middle] * 20, varied, varied))
        (first, goal), (again, _) = (verdict(value / same, 1.3, at_most=True) for value in (new, seen))
        row(f"about {middle} steps, `recurrent_dropout={rate}`", same, new, first, seen, again, goal)


def _large_table(options):
    table("an embedding table", "ggnet ms/step", "pytorch ms/step", "speed-up", "goal")
    workload = ALL["embedding"]._replace(sizes=(4_000_000, 32, 128), steps=2)
    made, data = [CONTENDERS[who](workload, options.threads) for who in ("ggnet", "pytorch")], workload.data()
    ours, theirs = race({one: functools.partial(one.epoch, *data) for one in made}, options.rounds).values()
    row("4,000,000 rows of 32", 500 * ours, 500 * theirs, *verdict(theirs / ours, 1))


#: By name: a workload, its changes, the threads if not the usual, and the sizes of its batches.
_MEMORY = {
    "resnet, a batch of 128": ("resnet", {}, 0, [128]),
    "resnet, 33 sizes of batch up to 128": ("resnet", {}, 0, range(96, 129)),
    "attention over 2,048 steps": ("attention", {}, 0, [2]),
    "attention over 4,096 steps": ("attention", {"shape": (4096, 128)}, 0, [2]),
    "attention over 8,192 steps": ("attention", {"shape": (8192, 128)}, 0, [2]),
    "gpt with 50,257 words": ("gpt", {"sizes": (50_257, 256, 4, 4)}, 0, [16]),
    "LSTM 1024, 2 threads": ("lstm", {"sizes": (1024,)}, 2, [64]),
    "LSTM 1024, 64 threads": ("lstm", {"sizes": (1024,)}, 64, [64]),
}


def strains(options):
    _busy_neighbour(options)
    _new_lengths(options)
    _large_table(options)
    table("peak memory of ggnet", "MB")
    for name in _MEMORY:
        command = [sys.executable, "-m", "benchmarks.strains", name, str(options.threads)]
        row(name, f"{int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) * 1024e-6:,.0f}")


if __name__ == "__main__":
    name, changes, threads, sizes = _MEMORY[sys.argv[1]]
    workload = ALL[name]._replace(batch=max(sizes), **changes)
    model, (x, y) = Ggnet(workload, threads or int(sys.argv[2])).model, workload.data(1)
    for size in sizes:
        model.train_on_batch(x[:size], y[:size])
    print(peak_kilobytes())
