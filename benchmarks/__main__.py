"""Times ggnet against its peers, interleaved in one run. Prints medians, as Markdown tables."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.dnn import dnn_accuracy, dnn_cost
from benchmarks.frameworks import CONTENDERS, Ggnet
from benchmarks.inference import quantized, streams
from benchmarks.own_steps import own_steps, wgan
from benchmarks.pretrained import generate, lora
from benchmarks.report import race, row, table, verdict
from benchmarks.scale import large_data, ranks
from benchmarks.strains import strains
from benchmarks.workloads import ALL, LARGE, ODD, STANDARD

PEERS = ["pytorch", "compile", "keras"]
PRODUCT_SHAPES = [(128, 784, 256), (512, 1024, 1024), (64, 128, 512), (4096, 64, 64), (7744, 288, 64)]


def contenders(options, workload, names):
    made = {name: CONTENDERS[name](workload, options.threads, options.backend) for name in ("ggnet", *names)}
    counts = {name: one.parameters for name, one in made.items()}
    assert len(set(counts.values())) == 1, f"The models differ in size: {counts}"
    return made


def step_times(options, workload, made, data):
    """In milliseconds."""
    seconds = race({who: lambda one=one: one.epoch(*data) for who, one in made.items()}, options.rounds)
    return {who: 1000 * value / workload.steps for who, value in seconds.items()}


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
        first = made["ggnet"].epoch(*data)
        times = step_times(options, workload, made, data)
        assert made["ggnet"].epoch(*data) < 0.95 * first, f"ggnet does not learn {name}."
        ours, *theirs = times.values()
        row(name, f"{made['ggnet'].parameters:,}", ours, *theirs, *verdict(min(theirs) / ours, workload.goal))


def tiny(options):
    table("tiny models", "ggnet ms/step", "speed-up over pytorch", "goal", "over keras", "goal")
    for name in ("tiny", "tiny-50"):
        made = contenders(options, ALL[name], ["pytorch", "keras"])
        ours, pytorch, keras = step_times(options, ALL[name], made, ALL[name].data()).values()
        row(name, ours, *verdict(pytorch / ours, 20), *verdict(keras / ours, 12))


def bf16(options):
    """With `--avx2` the instruction is emulated, which gives its losses but not its speed."""
    import ggnet as gg
    from ggnet.backend.cpu import kernels

    if not (kernels.library().has_bf16 or options.avx2):
        return print("\nNo times for bf16: this processor has no instructions for it.")
    kernels.library().has_bf16, speeds = True, ("ggnet ms/step", "autocast ms/step", "speed-up", "goal")
    table("bf16", "float32's loss", "difference, %", "goal", *(() if options.avx2 else speeds))
    for name, workload in options.workloads.items():
        data, losses = workload.data(), []
        for precision in ("f32", "bf16"):
            gg.configure(matmul_precision=precision)
            made = contenders(options, workload, [] if options.avx2 else ["autocast"])
            losses.append([made["ggnet"].epoch(*data) for _ in range(3)][-1])
        cells = [losses[0], *verdict(100 * abs(losses[1] / losses[0] - 1), 2, at_most=True)]
        if not options.avx2:
            ours, theirs = step_times(options, workload, made, data).values()
            cells += ours, theirs, *verdict(theirs / ours, 1.1)
        row(name, *cells)
    gg.configure(matmul_precision="f32")


def graphs(options):
    from ggnet.backend.gpu import vulkan
    from ggnet.training.profiling import step_cost

    if why := vulkan.survey().why_none:
        return print(f"\nNo counts of Vulkan's graphs. {why}")
    table("a step on Vulkan", "nodes", "MB moved")
    for name, workload in STANDARD.items():
        model = Ggnet(workload, options.threads, "vulkan").model
        nodes, moved = step_cost(model, *workload.data(1))
        row(name, f"{nodes:,}", moved / 1e6)


def predict(options):
    table("prediction", "ggnet ms/batch", "pytorch ms/batch", "onnxruntime ms/batch", "speed-up", "goal")
    for name, workload in ({"tiny, one row": ALL["tiny"]._replace(batch=1, steps=1)} | options.workloads).items():
        made, x = contenders(options, workload, ["pytorch", "onnxruntime"]), workload.data()[0]
        runs = {who: lambda one=one, x=x: one.predict(x) for who, one in made.items()}
        seconds = race(runs, options.rounds, 2 if len(x) > 1 else 5000)
        ours, *theirs = (1000 * value / workload.steps for value in seconds.values())
        row(name, ours, *theirs, *verdict(min(theirs) / ours, 1))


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
        row(name, ours, theirs, *verdict(ours / theirs, 0.7, at_most=True))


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


TRAINING = product, train, tiny, bf16, graphs, predict, start, memory, strains, scaling, estimator, diagnose
OTHERS = own_steps, wgan, quantized, streams, lora, generate, large_data, ranks, dnn_accuracy, dnn_cost
PARTS = {part.__name__: part for part in (*TRAINING, *OTHERS)}


def main():
    from ggnet.backend import devices
    from ggnet.base.machine import usable_cores

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=["standard", "large", "odd", *ALL], default=list(ALL))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--backend", default="cpu", help="ggnet's backend; the peers always use the CPU")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="hold ggnet's kernels and PyTorch to AVX2")
    parser.add_argument("--llama-cpp", default=f"{sys.prefix}/llama/bin", help="the folder of its programs")
    options = parser.parse_args()
    if options.avx2:
        (build,) = Path(devices.__file__).parent.glob("cpu/kernels/_avx2.*")
        os.environ.update(
            GGNET_KERNELS=str(build),
            ATEN_CPU_CAPABILITY="avx2",
            ONEDNN_MAX_CPU_ISA="AVX2",
            MKL_ENABLE_INSTRUCTIONS="AVX2",
        )
    groups = {"standard": STANDARD, "large": LARGE, "odd": ODD}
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
