"""Random wiring of layers. Each line of source runs as it is written, so the next knows its input's shape."""

import itertools
import math

import numpy as np

import ggnet as gg
from ggnet.base import tree
from tests.fuzz import arguments, expressions, subclasses
from tests.fuzz.arguments import LAYERS, MERGES, ROW_SHAPES, Code, call
from tests.fuzz.data import INTEGERS, VOCABULARY, WORDS, predicted_shape, values
from tests.layers.cases import RECURRENT

#: For each layer that runs on the host: the kinds of data that it takes.
ON_THE_HOST = {
    "StringLookup": ("words",), "IntegerLookup": ("keys",), "Hashing": ("words", "keys"),
    "HashedCrossing": ("words", "keys"), "TextVectorization": ("texts",),
}  # fmt: skip
#: Inputs of these types, and steps that do nothing but choose such an input.
TYPED = "int32", "bool", "float16", "bfloat16"
#: Steps that wire several layers or ops.
WIRINGS = "MultiHeadAttention", "operator", "slice", "shared", "nested", "states", "remat", "casts"
#: Seed n starts with step n of these, so that any run of as many seeds has them all.
STEPS = (
    *LAYERS, *MERGES, "Attention", "AdditiveAttention", "GroupQueryAttention", "ReversibleEmbedding",
    "Embedding", *ON_THE_HOST, *TYPED, *WIRINGS,
)  # fmt: skip
_OPERATORS = (
    "2 * {0} - 1", "-{0} / 3", "{0} ** 2", "abs({0})", "{0} * ({0} > 0.1)", "1 / (1 + {0} * {0})", "1.5 ** {0}",
    "ops.clip({0}, -0.5, 0.5)", "ops.where({0} < 0.2, {0}, 0.5)", "ops.erf({0})", "ops.normalize({0}, {axis})",
    "{0} - ops.mean({0}, {axis}, True)", "{0} * ops.max({0}, {axis}, True)", "{0} + ops.var({0}, {axis}, True)",
    "ops.logsumexp({0}, {axis}, True)", "ops.flip({0}, {axis})", "ops.take({0}, [0, -1, 0], {axis})",
    "ops.repeat({0}, 2, {axis})", "ops.tile({0}, (1, 2))", "ops.softmax({0}, {axis})", "ops.stack([{0}, -{0}], -1)",
    "ops.swapaxes({0}, {axis}, -1)", "ops.sum({0}, {axis}, keepdims=True)", "{0} + ops.stop_gradient({0})",
    "ops.pad({0}, {margins}, constant_values=0.5)", "ops.leaky_relu({0}, 0.1)", "ops.elu({0}, 0.5)",
    "ops.gelu({0}, True)", "{0} @ ops.ones(({width}, 2))", "ops.one_hot(ops.argmax({0}, -1), {width}) * {0}",
)  # fmt: skip
_MOST_VALUES = 150


def new_scope(backend="cpu"):
    """The names that a script may use."""
    data = {"values": values, "predicted_shape": predicted_shape}
    return {"gg": gg, "L": gg.layers, "ops": gg.ops, "np": np, "backend": backend} | data | subclasses.BY_NAME


class Network:
    """Tensors are known by their names in the source."""

    def __init__(self, dice):
        self.dice, self.lines, self.scope = dice, [], new_scope()
        self._numbers = itertools.count()
        #: The kind of data for each input, as `values` takes it.
        self.inputs = {}
        self.tensors, self.side_outputs = [], []

    def let(self, source, name=None):
        name = name or f"t{next(self._numbers)}"
        self.lines.append(f"{name} = {source}")
        exec(self.lines[-1], self.scope)
        return Code(name)

    def shape(self, x):
        return self.scope[x].shape

    def new_input(self, step):
        """An input that suits `step`, and the layers that must come first."""
        d = self.dice
        if step in ON_THE_HOST:
            return self._input_for_host(step)
        ranks = LAYERS[step][0] if step in LAYERS else (3,) if step in ("MultiHeadAttention", "states") else (2, 3, 4)
        if step in ROW_SHAPES:
            return self._input("numbers", (d.size(),)), []
        rank = 3 if 3 in ranks and d.chance(0.3) else d.choice(ranks)
        lengths = [None if d.chance(0.15) else d.randint(1, 5 if rank < 5 else 3) for _ in range(rank - 2)]
        if step.startswith("ConvLSTM"):
            # It takes no mask by pixel, and needs the size of its images.
            return self._input("numbers", (lengths[0], *(n or 2 for n in lengths[1:]), d.size())), ["L.Dense(2)"]
        if step in TYPED:
            return self._input(step, (*lengths, d.size()), dtype=step), [call("L.Dense", d.size())] * (step != "int32")
        if step == "Embedding" or (rank > 2 and d.chance(0.15)):
            return self._input("ids", tuple(lengths), **d.some(dtype=d.pick("int32", "int64"))), [self._table()]
        kind = "padded" if rank > 2 and d.chance(0.4) else "numbers"
        # The Dense makes the gradient pass through what follows.
        first = [call("L.Masking")] * (kind == "padded") + [call("L.Dense", d.size())] * d.chance(0.7)
        return self._input(kind, (*lengths, d.size())), first

    def _input(self, kind, shape, **options):
        x = self.let(call("gg.Input", shape, name=f"in{len(self.inputs)}", **options))
        self.inputs[x] = kind
        return x

    def _table(self):
        d = self.dice
        options = {"embeddings_initializer": "he_normal", "mask_zero": d.chance()} | d.lora()
        return call("L.Embedding", VOCABULARY, d.size(), **options)

    def _input_for_host(self, name):
        d = self.dice
        kind, mode = d.choice(ON_THE_HOST[name]), d.pick("int", "int", "multi_hot", "count")
        shape = (1 if name in ("TextVectorization", "HashedCrossing") else d.randint(1, 4),)
        x = self._input(kind, shape, dtype="int64" if kind == "keys" else "string")
        if name == "HashedCrossing":
            other = self._input("keys", shape, dtype="int64")
            return self.let(call(call("L.HashedCrossing", VOCABULARY), [x, other])), [self._table()]
        if name == "Hashing":
            options = {"num_bins": VOCABULARY}
        else:
            options = {"vocabulary": d.sample(INTEGERS if kind == "keys" else WORDS, 4)}
        if name == "IntegerLookup":
            options |= d.some(num_oov_indices=3)
        if name == "TextVectorization" and mode == "int":
            options["output_sequence_length"] = d.randint(1, 5)
        return x, [call(f"L.{name}", output_mode=mode, **options), self._table() if mode == "int" else "L.Dense(3)"]

    def begin(self, step):
        """Floats, from a new input that suits `step`."""
        d, (x, first) = self.dice, self.new_input(step)
        if step != "int32":
            return self.through(x, first)
        # The product wraps, which carries a wrong low bit up to those that a float keeps.
        return self.let(f"{expressions.integers(d, [x], 2)} * 1000000007 / {2.0**31}")

    def _adapter(self, shape, ranks):
        """A layer that brings `shape` nearer to a small one of these ranks with a known width; None if it is one."""
        is_large = math.prod(size or 3 for size in shape[1:]) > _MOST_VALUES
        if shape[-1] is None or len(shape) > max(ranks) or is_large:
            if len(shape) == 2 and shape[-1]:
                return call("L.Dense", 4)
            if len(shape) == 3:
                return call("L.GlobalAveragePooling1D")
            return call("L.GlobalAveragePooling2D") if len(shape) == 4 else call("L.Reshape", (-1, shape[-1] or 1))
        if len(shape) < min(ranks):
            if len(shape) == 2 and self.dice.chance():
                return call("L.RepeatVector", self.dice.randint(2, 3))
            part = self.dice.divisor(shape[-1])
            # Known sizes stay, so that a sequence does not grow long.
            outer = (-1, *[1] * (len(shape) - 3)) if None in shape[1:] else shape[1:-1]
            return call("L.Reshape", (*outer, part, shape[-1] // part))
        return None

    def adapted(self, x, ranks=arguments.ANY, layers=None):
        while adapter := self._adapter(self.shape(x), ranks):
            x = self.through(x, [adapter], layers)
        return x

    def through(self, x, sources, layers=None):
        """Applies new layers, and adds their names to `layers`."""
        for source in sources:
            layer = self.let(source)
            x = self.let(f"{x} >> {layer}")
            if layers is not None:
                layers.append(layer)
        return x

    def _with_rows(self, x, shape, layers):
        """Its values lie from 0 to 1, as the records of augmentations expect."""
        sources = [call("L.Dense", math.prod(shape), "sigmoid"), *[call("L.Reshape", shape)] * (len(shape) > 1)]
        return self.through(self.adapted(x, (2,), layers), sources, layers)

    def chain(self, x, names, layers=None):
        for name in names:
            if name in ROW_SHAPES:
                x = self._with_rows(x, ROW_SHAPES[name], layers)
            else:
                x = self.adapted(x, LAYERS[name][0], layers)
            x = self.through(x, [arguments.layer(self.dice, name, self.shape(x))], layers)
        return x

    def random_layers(self, most):
        return arguments.some_layers(self.dice, self.dice.pick(0, 1, 1, most))

    def step(self, name, x):
        if name in LAYERS:
            x = self.chain(x, [name])
        elif name in MERGES:
            x = self._merge(name, self.adapted(x))
        elif name not in ("Embedding", *ON_THE_HOST, *TYPED):
            x = getattr(self, f"_{name.lower()}")(self.adapted(x))
        self.tensors.append(x)
        return x

    def _twin(self, x):
        """Another tensor of the same shape."""
        shape = self.shape(x)
        others = [y for y in self.tensors if y != x and self.shape(y) == shape and None not in shape[1:]]
        if others and self.dice.chance(0.7):
            return self.dice.choice(others)
        return self.through(x, [call("L.Dense", shape[-1], self.dice.activation())])

    def _merge(self, name, x):
        d, shape = self.dice, self.shape(x)
        operands = [x, *(self._twin(x) for _ in range(1 if name in ("Subtract", "Dot") else d.randint(1, 2)))]
        options = {"Concatenate": d.some(axis=d.axis(shape)), "Dot": {"axes": d.axis(shape), "normalize": d.chance()}}
        if name not in options and d.chance(0.25):
            operands[1] = self.through(x, [call("L.Dense", 1)])
        d.shuffle(operands)
        if d.chance():
            return self.let(call(f"L.{name.lower()}", operands, **options.get(name, {})))
        return self.let(f"{operands} >> {call(f'L.{name}', **options.get(name, {}))}")

    def _operator(self, x):
        d, shape = self.dice, self.shape(x)
        if d.chance(0.25):
            return self.let(f"{x} {d.pick('+', '-', '*')} {self._twin(x)}")
        margins = [(0, 0), *((d.randint(0, 1), d.randint(0, 2)) for _ in shape[1:])]
        return self.let(d.choice(_OPERATORS).format(x, axis=d.axis(shape), width=shape[-1], margins=margins))

    def _casts(self, x):
        return self.let(self.dice.choice(expressions.CASTS).format(x))

    def _remat(self, x):
        [name] = arguments.some_layers(self.dice, 1, self.shape(x))
        return self.through(x, [call("gg.remat", self.let(arguments.layer(self.dice, name, self.shape(x))))])

    def _slice(self, x):
        d, parts = self.dice, []
        for size in self.shape(x)[1:]:
            start = d.randrange(size or 1)
            parts.append(d.pick(":", "::-1", "::2", f"{start}:", f":{start + 1}", f"{start}::-2", f"{start}, None"))
        return self.let(f"{x}[:, {', '.join(parts)}]")

    def _shared(self, x):
        d, layers = self.dice, []
        self.chain(x, arguments.some_layers(d, 1, self.shape(x)), layers)
        y, z = (self.let(f"{layers[-1]}({one})") for one in (x, self._twin(x)))
        return self.let(call("L.add", [y, z]))

    def _nested(self, x):
        d, layers = self.dice, []
        first = self.let(call("gg.Input", self.shape(x)[1:]))
        last = self.chain(first, ["Dense", *self.random_layers(2)], layers)
        inner = call("gg.Model", first, last) if d.chance() else call("gg.Sequential", layers)
        if d.chance(0.3):
            self.side_outputs.append(self.let(f"{layers[0]}({x})"))
        return self.let(call(self.let(inner), x, **d.some(training=d.chance())))

    def _multiheadattention(self, x):
        d, query = self.dice, self.adapted(x, (3,))
        value = self.adapted(d.choice([query, *self.tensors]), (3,))
        width = d.size()
        options = d.some(value_dim=d.size(), dropout=0.2, output_shape=(2, 2), rope=width % 2 == 0)
        layer = call("L.MultiHeadAttention", d.randint(1, 3), width, **options | arguments.affine(d))
        named = d.some(use_causal_mask=True, return_attention_scores=True)
        if d.chance(0.2):
            named["key"] = self._twin(value)
        if d.chance(0.2):
            named["attention_mask"] = self.let(f"{query}[:, :, :1] > ops.swapaxes({value}[:, :, :1], 1, 2)")
        return self._first_of(self.let(call(self.let(layer), query, value, **named)))

    def _attend(self, layer, x, inputs=lambda *both: [list(both)]):
        query = self.adapted(x, (3,))
        named = self.dice.some(use_causal_mask=True, return_attention_scores=True)
        return self._first_of(self.let(call(self.let(layer), *inputs(query, self._twin(query)), **named)))

    def _attention(self, x):
        return self._attend(call("L.Attention", **self.dice.some(use_scale=True, score_mode="concat", dropout=0.2)), x)

    def _additiveattention(self, x):
        return self._attend(call("L.AdditiveAttention", **self.dice.some(use_scale=False, dropout=0.2)), x)

    def _groupqueryattention(self, x):
        d, heads = self.dice, self.dice.randint(1, 4)
        layer = call("L.GroupQueryAttention", d.size(), heads, d.divisor(heads), **d.some(dropout=0.2, use_gate=True))
        return self._attend(layer, x, lambda *both: both)

    def _reversibleembedding(self, x):
        options = self.dice.some(tie_weights=False, logit_soft_cap=0.5)
        layer = self.let(call("L.ReversibleEmbedding", VOCABULARY, self.shape(x)[-1], **options))
        return self.let(call(layer, x, reverse=True))

    def _states(self, x):
        d, x = self.dice, self.adapted(x, (3,))
        name = d.choice(RECURRENT)
        options = arguments.recurrent(d, name) | {"return_state": True}
        layer, count = call(f"L.{name}", **options), 1 + (name == "LSTM")
        if d.chance(0.3):
            layer, count = call("L.Bidirectional", layer, d.pick("concat", None)), 2 * count
        row = self.adapted(d.choice([x, *self.tensors]), (2,))
        states = [self.through(row, [call("L.Dense", options["units"])]) for _ in range(count)]
        return self._first_of(self.let(call(self.let(layer), x, initial_state=states)))

    def _first_of(self, results):
        if not isinstance(self.scope[results], tuple | list):
            return results
        names = [f"{results}_{index}" for index in range(len(tree.leaves(self.scope[results])))]
        self.let(results, ", ".join(names))
        self.side_outputs.append(Code(self.dice.choice(names[1:])))
        return Code(names[0])
