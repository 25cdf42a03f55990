"""Quantized models against float32, and streams against predicting the whole prefix again."""

from unittest import mock

import numpy as np

from benchmarks.report import race, row, table, verdict


def quantized(options):
    import ggnet as gg

    gg.configure(threads=options.threads)
    model = gg.Sequential([gg.Input((2048,)), *(gg.layers.Dense(2048, "relu") for _ in range(3))]).to(options.backend)
    models = {"f32": model} | {kind: gg.quantize(model, kind) for kind in ("f16", "q8_0", "q4_k", "q4_0")}
    table("three Dense 2048", "MB", "ms for 1 row", "speed-up", "goal", "ms for 64 rows", "speed-up")
    one, many = (
        race({kind: lambda m=m, x=x: m.predict(x, 64) for kind, m in models.items()}, options.rounds, repeats)
        for x, repeats in ((np.random.default_rng(0).random((n, 2048), np.float32), 200 // n) for n in (1, 64))
    )
    for kind, each in models.items():
        gain = one["f32"] / one[kind]
        judged = verdict(gain, 2) if kind == "q4_0" else (f"{gain:.2f}", "")
        size = sum(weight.nbytes for weight in each.weights) / 1e6
        row(kind, size, 1000 * one[kind], *judged, 1000 * many[kind], f"{many['f32'] / many[kind]:.2f}")


def streams(options):
    import ggnet as gg
    from ggnet import layers as L
    from ggnet.backend.program import Program

    gg.configure(threads=options.threads)
    blocks = [L.TransformerBlock(4, causal=True, rope=True) for _ in range(2)]
    model = gg.Sequential([gg.Input((None,)), L.Embedding(100, 64), *blocks, L.Dense(100)]).to(options.backend)
    stream, ids, tokens = model.stream(), np.random.default_rng(0).integers(0, 100, (1, 2000)), 20
    table("prefix", "stream ms/token", "`predict` on the prefix, ms", "speed-up", "programs built in these tokens")
    for prefix in (50, 200, 450, 950, 1950):
        stream.feed(ids[:, stream.position : prefix])
        start = stream.snapshot()
        stream.feed(ids[:, :1])
        model.predict(ids[:, :prefix])

        def generate():
            for _ in range(tokens):
                stream.feed(ids[:, :1])

        seconds = []
        with mock.patch.object(Program, "__init__", autospec=True, side_effect=Program.__init__) as built:
            for _ in range(options.rounds):
                stream.restore(start)
                runs = {"stream": generate, "predict": lambda prefix=prefix: model.predict(ids[:, :prefix])}
                seconds.append(list(race(runs, 1).values()))
        ours, theirs = np.median(seconds, 0) * [1000 / tokens, 1000]
        row(prefix, float(ours), float(theirs), float(theirs / ours), built.call_count)
