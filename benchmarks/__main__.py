"""Times ggnet against its peers, interleaved in one run. Prints medians, as Markdown tables."""

import argparse
import os
import subprocess
import sys

import numpy as np

from benchmarks.dnn import dnn_accuracy, dnn_cost
from benchmarks.frameworks import CONTENDERS, Ggnet
from benchmarks.inference import quantized, streams
from benchmarks.own_steps import own_steps, wgan
from benchmarks.report import race, row, table, verdict
from benchmarks.scale import large_data, ranks
from benchmarks.workloads import ALL, CLASSES, ODD, STANDARD

PRODUCT_SHAPES = [(128, 784, 256), (512, 1024, 1024), (64, 128, 512), (4096, 64, 64), (7744, 288, 64)]


def contenders(options, workload, names):
    made = {name: CONTENDERS[name](workload, options.threads, options.backend) for name in ("ggnet", *names)}
    counts = {name: one.parameters for name, one in made.items()}
    assert len(set(counts.values())) == 1, f"The models differ in size: {counts}"
    return made


def product(options):
    import ggnet as gg
    from ggnet.backend import devices
    from ggnet.backend.program import Program
    from ggnet.graph.primitives import matmul
    from ggnet.graph.variable import Variable

    gg.configure(threads=options.threads)
    table("M x K x N", "ggnet GFLOP/s", "NumPy GFLOP/s", "ratio", "goal")
    for m, k, n in PRODUCT_SHAPES:
        a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        program, out = (
            Program(devices.choose(options.backend), [], [matmul(Variable(a), Variable(b))]),
            np.empty((m, n), np.float32),
        )
        runs = {"ggnet": program.run, "numpy": lambda a=a, b=b, out=out: np.matmul(a, b, out=out)}
        ours, theirs = (2e-9 * m * k * n / s for s in race(runs, options.rounds, int(1e10 / (m * k * n))).values())
        np.testing.assert_allclose(program.outputs[0], out, atol=1e-3)
        row(f"{m} x {k} x {n}", ours, theirs, *verdict(ours / theirs, 0.85))


def train(options):
    table("workload", "parameters", *(f"{name} ms/step" for name in ("ggnet", *options.peers)), "speed-up", "goal")
    for name, workload in options.workloads.items():
        made, data = contenders(options, workload, options.peers), workload.data()
        seconds = race({who: lambda one=one, data=data: one.epoch(*data) for who, one in made.items()}, options.rounds)
        assert made["ggnet"].epoch(*data) < 0.5 * np.log(CLASSES), f"ggnet does not learn {name}."
        ours, *theirs = (1000 * value / workload.steps for value in seconds.values())
        row(name, f"{made['ggnet'].parameters:,}", ours, *theirs, *verdict(min(theirs) / ours, workload.goal))


def graphs(options):
    from ggnet.backend.gpu import vulkan
    from ggnet.training.profiling import step_cost

    if why := vulkan.survey().why_none:
        return print(f"\nNo counts of Vulkan's graphs. {why}")
    table("a step on Vulkan", "nodes", "MB moved")
    for name, workload in options.workloads.items():
        model = Ggnet(workload, options.threads, "vulkan").model
        nodes, moved = step_cost(model, *workload.data(1))
        row(name, f"{nodes:,}", moved / 1e6)


def predict(options):
    table("prediction", "ggnet ms/batch", "pytorch ms/batch", "speed-up", "goal")
    made, x = contenders(options, ALL["tiny"], ["pytorch"]), ALL["tiny"].data(1)[0][:1]
    torch, model = made["pytorch"].torch, made["pytorch"].model.eval()
    tensor, ours = torch.from_numpy(x), made["ggnet"].model
    with torch.inference_mode():
        seconds = race({"ggnet": lambda: ours.predict(x), "pytorch": lambda: model(tensor)}, options.rounds, 5000)
    row(
        "tiny, one row",
        *(1000 * value for value in seconds.values()),
        *verdict(seconds["pytorch"] / seconds["ggnet"], 1),
    )
    for name, workload in options.workloads.items():
        made, x = contenders(options, workload, ["pytorch"]), workload.data()[0]
        seconds = race({who: lambda one=one, x=x: one.predict(x) for who, one in made.items()}, options.rounds, 3)
        row(
            name,
            *(1000 * value / workload.steps for value in seconds.values()),
            *verdict(seconds["pytorch"] / seconds["ggnet"], 1),
        )


def fresh_process(options, who, workload, steps):
    """Its peak memory in MB."""
    command = [sys.executable, "-m", "benchmarks.process", who, workload, options.threads, steps, options.backend]
    return int(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout) * 1024e-6


def start(options):
    table("process start to the end of the first epoch", "ggnet s", "pytorch s", "speed-up", "goal")
    runs = {who: lambda who=who: fresh_process(options, who, "tiny", 100) for who in ("ggnet", "pytorch")}
    ours, theirs = race(runs, options.rounds).values()
    row("tiny, 100 steps", ours, theirs, *verdict(theirs / ours, 5))


def memory(options):
    table("peak memory", "ggnet MB", "pytorch MB", "ratio", "goal")
    for name, workload in options.workloads.items():
        ours, theirs = (fresh_process(options, who, name, workload.steps) for who in ("ggnet", "pytorch"))
        row(name, ours, theirs, *verdict(ours / theirs, 0.5, at_most=True))


def scaling(options):
    table("ten times the", "seconds before", "seconds after", "ratio", "goal")
    mlp, lstm = ALL["mlp"], ALL["lstm"]._replace(steps=4)
    for what, pair in {
        "rows of mlp": (mlp, mlp._replace(steps=600)),
        "length of lstm": (lstm, lstm._replace(shape=(640, 32))),
    }.items():
        runs = {}
        for workload in pair:
            model, data = Ggnet(workload, options.threads, options.backend), workload.data()
            runs[workload] = lambda model=model, data=data: model.epoch(*data)
        before, after = race(runs, options.rounds).values()
        row(what, before, after, *verdict(after / before, 12, at_most=True))


def estimator(options):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    from ggnet.sklearn import Classifier

    table("digits, default arguments", "ggnet s", "accuracy", "MLPClassifier s", "accuracy", "speed-up", "goal")
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    made = Classifier(random_state=0, backend=options.backend), MLPClassifier(random_state=0)
    ours, theirs = race({one: lambda one=one: one.fit(x, y) for one in made}, options.rounds).values()
    scores = [float(one.score(x_test, y_test)) for one in made]
    row("fit", ours, scores[0], theirs, scores[1], *verdict(theirs / ours, 1))


def diagnose(options):
    table("command", "seconds", "goal")
    command = [sys.executable, "-m", "ggnet", "diagnose", "--backend", "cpu"]
    seconds = race({"": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)}, 3)[""]
    row("`ggnet diagnose --backend cpu`", *verdict(seconds, 10, at_most=True))


TRAINING = product, train, graphs, predict, start, memory, scaling, estimator, diagnose
OTHERS = own_steps, wgan, quantized, streams, large_data, ranks, dnn_accuracy, dnn_cost
PARTS = {part.__name__: part for part in (*TRAINING, *OTHERS)}


def main():
    from ggnet.backend import devices
    from ggnet.base.machine import usable_cores

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=["standard", "odd", *ALL], default=list(ALL))
    parser.add_argument("--peers", nargs="+", choices=["pytorch", "keras"], default=["pytorch", "keras"])
    parser.add_argument("--backend", default="cpu", help="ggnet's backend; the peers always use the CPU")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    groups = {"standard": STANDARD, "odd": ODD}
    options.workloads = {name: ALL[name] for given in options.workloads for name in groups.get(given, [given])}
    if hasattr(os, "sched_setaffinity") and options.threads < len(cores := sorted(os.sched_getaffinity(0))):
        # Start again on fewer cores, so that every library sizes its thread pool alike.
        os.sched_setaffinity(0, cores[: options.threads])
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]])

    used = "cpu", devices.choose(options.backend).name
    for device in (device for device in devices.describe() if device["backend"] in used):
        print(f"{device['backend']}: {device['name']} ({device['kind']}), {device['detail']}")
    for name in options.parts:
        PARTS[name](options)


main()
