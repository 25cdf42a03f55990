"""Layers that run another layer, or a function."""

import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks, seeds, tree
from ggnet.base.codec import Decoder, Encoder
from ggnet.base.configurable import Computed
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.matrices import padded_batch
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Before, Tensor, ancestors, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.cells import build_cell
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import BatchNormalization
from ggnet.layers.recurrent import Looping
from ggnet.layers.shapes import require_steps
from ggnet.layers.structure import title_of, walk
from ggnet.layers.symbolic import Spec

_recurrent = checks.instance_of(Looping, "a SimpleRNN, LSTM, GRU or RNN")
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda a, b: f.concatenate([a, b], -1),
    "sum": f.add,
    "mul": f.multiply,
    "ave": lambda a, b: (a + b) * 0.5,
}


class Bidirectional(Layer):
    """Runs copies of a recurrent layer forwards and backwards, and merges their outputs.

    With `return_sequences`, both outputs are in the input's order, and masked steps give zeros. States, whether
    returned or given as `initial_state`, are the forward ones and then the backward ones.

    Shapes:
        input: (batch, time, features)
        output: that of `layer`, but twice as wide with "concat"
        weights: those of `forward_layer`, then those of `backward_layer`

    Example:
        >>> L.Bidirectional(L.GRU(4, return_sequences=True))(np.ones((2, 5, 3))).shape
        (2, 5, 8)
    """

    layer: Annotated[Looping, _recurrent]
    """The recurrent layer to copy. Only its settings are used, not its weights."""
    merge_mode: Annotated[str | None, checks.one_of(*_MERGES, None)] = "concat"
    """"concat", "sum", "mul", "ave", or None for both outputs."""
    _: KW_ONLY
    backward_layer: Annotated[Looping | None, checks.optional(_recurrent)] = None
    """A layer for the other direction, with the opposite `go_backwards` and the same `return_sequences` and
    `return_state`. None makes a copy."""
    _fixed = "layer", "backward_layer"

    def __post_init__(self) -> None:
        # It holds only copies, so freezing must not reach this one.
        given: Looping = vars(self).pop("layer")
        super().__post_init__()

        def copy(prefix: str, go_backwards: bool) -> Looping:
            changes = {"name": prefix + given.name, "go_backwards": go_backwards}
            config = given.get_config() | changes
            if "cell" in config:
                encode = Encoder()
                described = encode(config["cell"])
                config["cell"] = Decoder(encode.custom_objects)(described)
            return type(given).from_config(config)

        self.forward_layer = forward = copy("forward_", given.go_backwards)
        self._backward = backward = self.backward_layer or copy("backward_", not given.go_backwards)
        self._made_backward, self.__dict__["backward_layer"] = self.backward_layer is None, backward
        self.__dict__["layer"] = copy("", given.go_backwards)
        self.layer.__dict__["_is_pattern"] = True
        same_outputs = (forward.return_sequences, forward.return_state) == (
            backward.return_sequences,
            backward.return_state,
        )
        if forward.go_backwards == backward.go_backwards or not same_outputs:
            raise ArgumentError(
                f"{title_of(self)}: `backward_layer` needs the opposite `go_backwards`, "
                "and the same `return_sequences` and `return_state`."
            )
        forward.zero_output_for_mask = backward.zero_output_for_mask = forward.return_sequences

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"backward_layer": None} if self._made_backward else {})

    @Computed
    def states(self) -> list[Variable]:
        """With a stateful layer, those of the forward direction and then those of the backward one."""
        return [*self.forward_layer.states, *self._backward.states]

    def reset_state(self) -> None:
        """With a stateful layer, let the next batch start from zeros in both directions."""
        self.forward_layer.reset_state()
        self._backward.reset_state()

    reset_states = reset_state

    def _sublayers(self) -> list[Layer]:
        return [self.forward_layer, self._backward]

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: bool = False) -> Any:
        states = [] if initial_state is None else tree.leaves(initial_state)
        half = len(states) // 2
        forward, *forward_states = tree.leaves(
            self.forward_layer(sequences, initial_state=states[:half] or None, mask=mask)
        )
        backward, *backward_states = tree.leaves(
            self._backward(sequences, initial_state=states[half:] or None, mask=mask)
        )
        if self.layer.return_sequences:
            backward = f.flip(backward, 1)
        outputs = [forward, backward] if self.merge_mode is None else [_MERGES[self.merge_mode](forward, backward)]
        outputs += forward_states + backward_states
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def compute_mask(self, inputs: Tensor, mask: Any) -> Any:
        return [self.forward_layer.compute_mask(inputs, mask)] * (1 if self.merge_mode else 2)


class Wrapper(Layer):
    """The base of layers that run one other `layer`. Its `build` builds that, and a subclass defines `call`.

    Shapes:
        weights: those of `layer`
    """

    layer: Annotated[Layer, checks.instance_of(Layer, "a layer")]
    """The layer that it runs."""

    def build(self, input_shape: Any = None) -> None:
        build_cell(self.layer, input_shape)


class TimeDistributed(Wrapper):
    """Applies one layer, with the same weights, to every step.

    It passes a padding mask on, but a `BatchNormalization` inside counts the padded steps.

    Shapes:
        input: (batch, time, ...)
        output: (batch, time, ...), with what `layer` gives for one step
        weights: those of `layer`

    Example:
        >>> L.TimeDistributed(L.Flatten())(np.ones((2, 5, 3, 4))).shape
        (2, 5, 12)
    """

    supports_masking = True

    def build(self, input_shape: Any = None) -> None:
        require_steps(input_shape)
        self.layer.compute_output_shape((None, *input_shape[2:]))

    def _counts_padding(self, x: Spec) -> bool:
        return len(x.mask_shape or ()) == 2 and any(isinstance(one, BatchNormalization) for one in walk(self))

    def call(self, inputs: Tensor, training: bool = False, mask: Any = None) -> Any:
        require_steps(inputs.shape)
        batch, length, *rest = inputs.shape
        # A mask with more axes than batch and time also describes what the inner layer gets.
        inner_mask = None if mask is None or as_tensor(mask).ndim < 3 else as_tensor(mask)
        real = None if mask is None else f.max(mask, tuple(range(2, as_tensor(mask).ndim)))

        def joined(join: Callable[..., Tensor], *parts: Tensor) -> Tensor:
            """It keeps the mask of inner axes where the layer does."""
            y, is_kept = join(*parts), parts[0].mask is not None
            return y if inner_mask is None else with_mask(y, join(*(x.mask for x in parts)) if is_kept else real)

        keeps_statistics = any(not weight.learned for weight in self.layer.weights)
        if training and keeps_statistics:
            # As in Keras, batch statistics are taken step by step.
            masks = [None] * length if inner_mask is None else f.unstack(inner_mask, 1)
            steps = [self.layer(with_mask(x, one)) for x, one in zip(f.unstack(inputs, 1), masks, strict=True)]
            by_output = zip(*map(tree.leaves, steps), strict=True)
            return tree.refill(steps[0], (joined(lambda *xs: f.stack(xs, 1), *ys) for ys in by_output))
        if inner_mask is not None:
            inner_mask = f.reshape(inner_mask, (-1, *inner_mask.shape[2:]))
        with padded_batch(lambda: None if real is None else f.reshape(real, -1)):
            outputs = self.layer(with_mask(f.reshape(inputs, (-1, *rest)), inner_mask))
        return tree.transform(functools.partial(joined, lambda y: f.reshape(y, (batch, length, *y.shape[1:]))), outputs)

    def compute_mask(self, inputs: Tensor, mask: Any) -> Any:
        return None if mask is None or as_tensor(mask).ndim > 2 else as_tensor(mask)


class Lambda(Layer):
    """Applies a function as a layer: `function(inputs, **arguments)`.

    A file holds only the function's name, which for a `lambda` is "<lambda>": supply it again in `custom_objects`. For
    anything with weights, write a subclass of `Layer`.

    Shapes:
        input: whatever the function takes
        output: whatever it gives

    Example:
        >>> L.Lambda(lambda x: x * x)(np.array([[2.0, 3.0]])).tolist()
        [[4.0, 9.0]]
    """

    function: Annotated[Callable[..., Any], checks.function]
    """It is written in `gg.ops`, and may take `mask` and `training` too."""
    output_shape: Annotated[Any, None] = None
    """Accepted as in Keras. The shape is found by tracing, whatever this says."""
    mask: Annotated[Any, None] = None
    """The output's padding mask, or a function `(inputs, mask)` that gives it."""
    arguments: Annotated[dict[str, Any] | None, checks.optional(checks.instance_of(dict, "a dict"))] = None
    """More keyword arguments for the function."""
    _takes_list = None

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        before, wanted = Before(), self._wanted()
        implied = {name: value for name, value in {"mask": mask, "training": training}.items() if name in wanted}
        outputs = self.function(inputs, **implied | (self.arguments or {}))
        if trace.current().is_dry and not trace.current().is_sealed and not seeds.is_restoring():
            nodes = ancestors((y for y in tree.leaves(outputs) if isinstance(y, Tensor)), before)
            used = {x for node in nodes for x in node.inputs if isinstance(x, Variable) and x.trainable}
            if strays := used - {*self.weights, *tree.leaves(inputs)}:
                warn(
                    f"{title_of(self)} uses the weight {min(x.name for x in strays)!r}, but does not hold it. Unless "
                    "another layer of the model does, it is neither trained nor saved. Write a subclass of Layer."
                )
        return outputs

    def _wanted(self) -> Container[str]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:  # some built-in functions show no signature
            return ()

    @property
    def _handles_masks(self) -> bool:
        return self.mask is not None or "mask" in self._wanted()

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        own = self.mask(inputs, mask) if callable(self.mask) else self.mask
        return tree.transform(lambda x: x if x is None else as_tensor(x), own)
