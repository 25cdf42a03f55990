"""The base class of layers."""

import functools
import inspect
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np

from ggnet import constraints, initializers, regularizers
from ggnet.base import absent, checks, names, seeds, tree
from ggnet.base.checks import Flag
from ggnet.base.configurable import Computed, Configurable, fields_of, name_of
from ggnet.base.machine import require_memory
from ggnet.base.policies import DTypePolicy, PolicyLike
from ggnet.base.warning import users_line, warn
from ggnet.base.watching import BOOKKEEPING, Edits, is_built_in
from ggnet.data.strings import holds_text
from ggnet.errors import ArgumentTypeError, ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.matrices import Matrix
from ggnet.graph.primitives import as_float, with_mask
from ggnet.graph.tensor import Array, Tensor, as_tensor
from ggnet.graph.variable import LOOSE, Variable, set_trainable
from ggnet.layers import settings
from ggnet.layers.input_spec import require_fit
from ggnet.layers.linears import Linears
from ggnet.layers.shapes import open_shape
from ggnet.layers.structure import may_read_text, own_weights, parameters_of, title_of, walk, weights_by_name
from ggnet.layers.symbolic import Call, OpenShape, Spec, Symbol, infer, require_numbers, symbol_of, symbols_in
from ggnet.regularizers import RegularizerLike
from ggnet.tracing.compiled import Compiled
from ggnet.tracing.function import evaluate, run_or_trace


def _layer_name(value: Any) -> str:
    if value is None or (isinstance(value, str) and not value):
        return ""
    if "/" in checks.text(value):
        raise checks.Expected('free of "/", which separates the parts of a weight\'s name')
    return str(value)


_AGGREGATION = checks.one_of(None, "none", "mean", "sum", "only_first_replica")
_signature = functools.cache(inspect.signature)


def _default_mode(call: Any) -> bool | None:
    default = getattr(_signature(call).parameters.get("training"), "default", None)
    return default if isinstance(default, bool) else None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | Symbol)


def _shapes(value: Any) -> Any:
    return tree.transform(lambda x: x.shape if _is_tensor(x) or isinstance(x, np.ndarray) else None, value)


def _masks(value: Any) -> Any:
    """The masks of nested tensors, or None if none has one."""
    masks = tree.transform(lambda x: x.mask if isinstance(x, Tensor) else None, value)
    return masks if any(mask is not None for mask in tree.leaves(masks)) else None


class Layer(Configurable):
    """The base class of layers. A subclass makes its weights in `build` and computes in `call`, using `gg.ops`.

    Call a layer on symbolic tensors to draw a model, or on arrays to get arrays. `x >> layer` is `layer(x)`. The first
    call builds it, and all calls share its weights. Gradients, output shapes and saving follow from `call`.

    Layers that are stored as attributes, or in lists or dicts, are sublayers. Make layers and weights in `__init__` or
    `build`, never in `call`. The constructor's arguments are saved for you; define `get_config` if they are not plain
    values, arrays or ggnet objects. Set `supports_masking = True` to pass the input's padding mask on.

    Example:
        >>> class Scale(gg.Layer):
        ...     def build(self, input_shape):
        ...         self.factor = self.add_weight(input_shape[-1:], gg.initializers.Constant(2.0), name="factor")
        ...
        ...     def call(self, x):
        ...         return x * self.factor
        >>> Scale()(np.ones((1, 3))).tolist()
        [[2.0, 2.0, 2.0]]
    """

    _: KW_ONLY
    name: Annotated[str, _layer_name] = ""
    """What summaries, errors and the paths of weights call it. It cannot hold "/". If empty, it is made from the name
    of the class."""
    trainable: Flag = True
    """Whether training changes its weights. Setting it later also sets it on all sublayers."""
    dtype: PolicyLike = None
    """"float32" or a `DTypePolicy`. A mixed policy is accepted with a warning, and all stays float32."""
    activity_regularizer: RegularizerLike = None
    """A penalty on the output, divided by the number of rows and added to the loss: a name such as "l2", or a
    regularizer."""
    input_shape: Annotated[OpenShape | None, checks.optional(open_shape)] = None
    """For the first layer of a `Sequential`, the shape of one row, in place of an `Input`. `input_dim=n` stands for
    `(n,)`, unless the layer has an argument of that name."""

    _family = "layer"
    #: Whether the input's padding mask also describes the output.
    supports_masking: ClassVar[bool] = False
    #: Whether `call` takes a list of tensors first, or one tensor; None if it may take anything.
    _takes_list: ClassVar[bool | None] = False
    _takes_images: ClassVar[bool] = False
    #: The arguments that are used once, when the layer is made.
    _fixed: ClassVar[tuple[str, ...]] = ()
    #: Set by the layers that run on the host.
    _host_types: ClassVar[tuple[str, ...]] = ()
    _built_for: Any = None
    #: The program of its calls on images, and weak references to the layers that it was made for.
    _kept_call: tuple[list[Any], Compiled] | None = None
    #: What `add_loss` got in its latest call on arrays.
    _added_losses: Sequence[Array] = ()
    #: An `InputSpec`, or one for each input, that each call is checked against.
    input_spec: Any = None
    #: Under any policy, a layer computes in float32.
    compute_dtype = variable_dtype = "float32"
    dtype_policy: Any = DTypePolicy()
    __array_ufunc__ = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        Layer._unbuild(self)
        if (current := trace.active()) and current.is_sealed and not trace.is_building():
            current.strays.append(self)
        return self

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if "input_dim" in arguments and "input_dim" not in fields_of(type(self)):
            width = checks.checked(type(self).__name__, "input_dim", arguments.pop("input_dim"), checks.count)
            arguments.setdefault("input_shape", (width,))
        return arguments

    def __post_init__(self) -> None:
        self.built = False
        self._weights: list[Variable] = []
        self._calls: list[weakref.ref[Call]] = []
        if self.name:
            names.reserve(self.name)
        else:
            self.__dict__["name"] = names.automatic(names.snake_case(name_of(type(self))).lstrip("_"))
        self._freeze_if_frozen(self._held())

    # What a subclass defines

    def build(self, input_shape: Any) -> None:
        """Make the weights, with `add_weight`. It runs once, before the first call.

        `input_shape` is that of the first argument of `call`, nested as that is, and may have None for the batch and
        for free lengths. A `build(self, query_shape, value_shape)` gets the shapes of the arguments so named.
        """

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output from `args` and `kwargs`, with `gg.ops`. Users call the layer itself, not this.

        It runs once for each batch shape, to build a graph, so its tensors have shapes but no values. Parameters named
        `training`, `mask` and `stream` are filled in, and so is `x_mask` for an argument `x`. Where no caller sets
        `training`, its default here holds.
        """
        raise StateError(f"{type(self).__name__} does not define `call`.")

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        """The output's padding mask, given the `inputs` and their `mask`: true at real steps, or None for no mask.

        By default it is the input's if `supports_masking` is set, and else None.
        """
        return tree.leaves(mask)[0] if self.supports_masking else None

    def add_weight(
        self,
        shape: Sequence[int] = (),
        initializer: Any = "glorot_uniform",
        dtype: Any = None,
        trainable: bool = True,
        *,
        regularizer: Any = None,
        constraint: Any = None,
        autocast: bool = True,
        aggregation: str | None = "none",
        name: str | None = None,
    ) -> Variable:
        """Make a weight of this layer, in `__init__` or `build`.

        Args:
            shape: Its sizes. The default is a scalar.
            initializer: A name, an initializer, or a function of `(shape, dtype)`. By default, a weight that is not
                float32 starts as zeros.
            dtype: "float32", "int32" or "bool". None is "float32", the only one that trains.
            trainable: Whether the optimizer changes it. If not, `call` may `assign` to it, which takes effect when the
                step succeeds.
            regularizer: A penalty on it that is added to the loss: a name, or a function of the weight.
            constraint: What the optimizer applies to it after each update: a name, or a function of the weight.
            autocast: Accepted as in Keras. It changes nothing.
            aggregation: Accepted as in Keras. It changes nothing.
            name: The last part of its path. One that the layer has already gets a number.
        """
        current = trace.current()
        if current.is_sealed and (not trace.is_building() or any(self in walk(x) for x in current.strays)):
            raise StateError(
                f"{trace.scope() or title_of(self)} makes new weights while the model runs. "
                "Make layers in `__init__` or `build`, and weights in `build`; never in `call`." + users_line()
            )
        sizes = checks.checked(title_of(self), "shape", shape, checks.sequence(checks.count))
        kind = checks.checked(title_of(self), "dtype", dtype or "float32", checks.one_of("float32", "int32", "bool"))
        if initializer is None or (isinstance(initializer, str) and initializer == "glorot_uniform"):
            initializer = "glorot_uniform" if kind == "float32" else "zeros"
        checks.checked(title_of(self), "autocast", autocast, checks.flag)
        checks.checked(title_of(self), "aggregation", aggregation, _AGGREGATION)
        if not seeds.is_restoring():
            require_memory(8 * math.prod(sizes), f"A weight of shape {sizes} in {title_of(self)}")
        name = names.distinct([*(weight.name for weight in self._weights), name or "variable"])[-1]
        # It takes no memory until it gets its values.
        zeros = np.broadcast_to(np.float32(0), sizes)
        weight = Variable.of(zeros, name, trainable and kind == "float32", regularizers.get(regularizer))
        weight.dtype = kind
        weight.constraint, weight.path = constraints.get(constraint), f"{self.name}/{name}"
        if not seeds.is_restoring():
            values = initializers.get(initializer)(sizes, dtype="float32")
            weight.write(weight.convert(evaluate(lambda: values) if isinstance(values, Tensor) else values))
        set_trainable(weight, self.trainable)
        current.made.append(weight)
        self._weights.append(weight)
        return weight

    add_variable = add_weight

    def add_loss(self, loss: Any) -> None:
        """Inside `call`: add the sum of `loss` to the training loss."""
        if not trace.is_active():
            raise StateError(f"{title_of(self)}: `add_loss` works only inside a layer's `call`.")
        trace.current().penalties.append(trace.Penalty(f.sum(loss), self))

    @Computed
    def losses(self) -> list[Any]:
        """What it and its sublayers gave to `add_loss` in their latest call, and their regularizers."""
        inside = walk(self)
        added: list[Any] = [value for value, layer in trace.current().penalties if layer in inside]
        added += () if trace.is_active() else (value for layer in inside for value in layer._added_losses)
        weights = [x for x in self.trainable_weights if x.regularizer]
        return added + (run_or_trace(lambda: [f.sum(x.regularizer(x)) for x in weights]) if weights else [])

    # Calling
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.name:
            raise StateError(f"{type(self).__name__}.__init__ must call super().__init__(**kwargs).")
        if not args and (first := parameters_of(type(self).call)[0]) in kwargs:
            args = (kwargs.pop(first),)
        if not args:
            raise ArgumentTypeError(f"{title_of(self)} needs an input.")
        if symbols_in((args, kwargs)):
            return self._call_on_symbols(args, kwargs)
        if trace.is_active():
            return self._call_on_tensors(*self._as_tensors(args), **kwargs)

        return self._call_on_arrays(args, kwargs)

    def _call_on_arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        called: list[Layer] = []
        inside = walk(self)
        if any(layer._takes_images for layer in inside):
            from ggnet.layers.images.repeating import kept_call

            if function := kept_call(self, inside, args, kwargs):
                return function(*args, **kwargs)
        if takes_text := holds_text(args[0]) and may_read_text(self):
            from ggnet.layers.host_calls import as_constants

            args = as_constants(args[0]), *args[1:]

        def build() -> Any:
            trace.current().training = None
            named = {key: as_tensor(x) if isinstance(x, np.ndarray) else x for key, x in kwargs.items()}
            outputs, current = self._call_on_tensors(*self._as_tensors(args), **named), trace.current()
            if takes_text:
                require_numbers(tree.leaves(outputs))
            called[:] = (x for x in current.met.values() if isinstance(x, Layer))
            return outputs, [[value for value, owner in current.penalties if owner is layer] for layer in called]

        outputs, added = evaluate(build)
        for layer, values in zip(called, added, strict=True):
            if values or layer._added_losses:
                layer._added_losses = values
        return outputs

    def __rrshift__(self, inputs: Any) -> Any:
        return self(inputs)

    def __rshift__(self, layer: Any) -> Any:
        raise ArgumentTypeError("A pipe starts with gg.Sequential() or with a tensor, not with a layer.")

    @staticmethod
    def _as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
        def convert(value: Any) -> Any:
            return as_tensor(value) if hasattr(value, "__array__") else value

        first = args[0]
        if not any(hasattr(leaf, "__array__") and not np.isscalar(leaf) for leaf in tree.leaves(first)):
            first = as_tensor(first)
        return tuple(tree.transform(convert, (first, *args[1:])))

    def _call_on_symbols(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree.leaves((args, kwargs))):
            raise ArgumentTypeError(
                f"{title_of(self)} got a weight beside a symbolic tensor. Write a layer that holds it."
            )
        with self._naming_errors(args):
            self._ensure_built(args, kwargs)
        # Copied, because the caller may go on to change its lists.
        args, kwargs = tree.transform(lambda leaf: leaf, (args, kwargs))
        call = Call(self, args, kwargs, infer(self._call_on_tensors, args, kwargs))
        self._remember(call)
        if not seeds.is_restoring() and (masked := [x.spec for x in call.inputs if x.spec.mask_shape]):
            if not (self._handles_masks or any(spec.mask_shape for spec in tree.leaves(call.specs))):
                warn(f"{title_of(self)} drops the padding mask: later layers will see padding as data.")
            elif len(call.inputs) == 1 and self._counts_padding(masked[0]):
                warn(
                    f"{title_of(self)} counts padding as data, as in Keras, so the outputs at real steps depend on it."
                )
        return call.outputs

    def _remember(self, call: Call) -> None:
        # Weakly, so that a model that is dropped frees its memory at once.
        self._calls = [*(known for known in self._calls if known()), weakref.ref(call)]

    @property
    def _handles_masks(self) -> bool:
        own_rule = type(self).compute_mask is not Layer.compute_mask
        return self.supports_masking or own_rule or "mask" in parameters_of(type(self).call)

    def _counts_padding(self, x: Spec) -> bool:
        """Whether it passes the mask on, and yet takes statistics over padded steps."""
        return False

    def _call_on_tensors(self, *args: Any, **kwargs: Any) -> Any:
        current, parameters = trace.current(), parameters_of(type(self).call)
        outer, current.met[id(self)] = (current.training, current.is_in_layer), self
        if self._takes_list:
            args = self._as_tensors(args)  # arrays may stand beside symbols
        if current.penalties and not trace.scope():
            inside = walk(self)
            current.penalties[:] = [one for one in current.penalties if one.layer not in inside]
        if (training := kwargs.pop("training", None)) is not None:
            current.training = checks.checked(title_of(self), "training", training, checks.flag)
        elif current.training is None:
            current.training = _default_mode(type(self).call)
        bound = dict(zip(parameters, args, strict=False)) | kwargs
        implied = {f"{name}_mask": _masks(value) for name, value in bound.items()}
        implied |= {"mask": _masks(args[0]), "training": bool(current.training), "stream": None}
        positional = parameters[: len(args)]
        for name, value in implied.items():
            if name in parameters and name not in positional and kwargs.get(name) is None:
                kwargs[name] = value
        try:
            with trace.scoped(f"{trace.scope()}/{self.name}".lstrip("/")), self._naming_errors(args):
                self._ensure_built(args, kwargs)
                self._require_arguments(args, kwargs)
                current.is_in_layer = True
                if self._takes_list is not None and kwargs.get("mask") is not None:
                    kwargs["mask"] = self._checked_mask(args[0], kwargs["mask"])
                outputs = current.call_layer(self, args, kwargs) if current.call_layer else self.call(*args, **kwargs)
                if regularizer := regularizers.get(self.activity_regularizer):
                    for output in tree.leaves(outputs):
                        self.add_loss(regularizer(as_float(output)) / output.shape[0])
                return self._with_masks(outputs, args[0], kwargs.get("mask", implied["mask"]))
        finally:
            current.training, current.is_in_layer = outer

    def _checked_mask(self, inputs: Any, mask: Any) -> Any:
        if not self._takes_list:
            return as_tensor(mask)
        if not isinstance(mask, list | tuple) or len(mask) != len(inputs):
            raise ArgumentTypeError(
                f"{title_of(self)}: `mask` must be a list with one for each input, got {mask!r:.100}."
            )
        return [None if one is None else as_tensor(one) for one in mask]

    def _with_masks(self, outputs: Any, inputs: Any, mask: Any) -> Any:
        tensors = tree.leaves(outputs)
        if not all(isinstance(x, Tensor) for x in tensors):
            raise ArgumentTypeError(f"{title_of(self)}: `call` must return tensors, got {outputs!r:.100}.")
        masks = [*tree.leaves(self.compute_mask(inputs, mask)), *[None] * len(tensors)]
        return tree.refill(
            outputs, (x if new is None else with_mask(x, new) for x, new in zip(tensors, masks, strict=False))
        )

    def _require_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            _signature(type(self).call).bind(self, *args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{title_of(self)} cannot be called like this: {error}.") from None

    def _ensure_built(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._takes_list is not None:
            given = args[0] if isinstance(args[0], list | tuple) else [args[0]]
            if self._takes_list != (given is args[0]) or not all(
                _is_tensor(x) or isinstance(x, np.ndarray) for x in given
            ):
                wanted = "a list of tensors" if self._takes_list else "one tensor"
                raise ArgumentTypeError(f"{title_of(self)} takes {wanted}, got {args[0]!r:.200}.")
        # A dry trace has stand-ins for the sizes that are None.
        if self.input_spec is not None and not trace.current().is_dry:
            require_fit(self.input_spec, args[0])
        if self.built:
            return
        wanted_shapes = parameters_of(type(self).build)
        before = len(self._weights)
        try:
            if len(wanted_shapes) > 1:
                # As in Keras, `build(self, query_shape, value_shape)` follows the names in `call`.
                self._require_arguments(args, kwargs)
                bound = dict(zip(parameters_of(type(self).call), args, strict=False)) | kwargs
                self.build(*(_shapes(bound.get(name.removesuffix("_shape"))) for name in wanted_shapes))
            else:
                self.build(_shapes(args[0]))
        except BaseException:
            del self._weights[before:]
            raise
        self.built = True

    def _unbuild(self) -> None:
        self.__dict__.update(built=False, _weights=[], _calls=[])

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "call" in vars(cls) and not is_built_in(cls):
            cls._takes_list = None
        if (init := vars(cls).get("__init__")) and not is_built_in(cls):

            @functools.wraps(init)
            def init_as_build(self: Layer, *args: Any, **kwargs: Any) -> None:
                with self._making_parts():
                    init(self, *args, **kwargs)

            cls.__init__ = init_as_build  # type: ignore[method-assign, assignment]
        if build := vars(cls).get("build"):
            # `layer.build(shape)` may be called by hand, and then must not run a second time.
            @functools.wraps(build)
            def build_and_mark(self: Layer, *args: Any, **kwargs: Any) -> None:
                if not self.built:
                    with self._making_parts():
                        build(self, *args, **kwargs)
                    self._built_for = args, kwargs
                    self.built = self.built or type(self).build is build_and_mark

            cls.build = build_and_mark  # type: ignore[method-assign]

    @contextmanager
    def _naming_errors(self, args: tuple[Any, ...]) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            if not hasattr(error, "layer"):
                shapes = " and ".join(str(x.shape) for x in tree.leaves(args) if _is_tensor(x))
                error.args = (f"{title_of(self)} cannot take the input shape {shapes}. {error}",)
                error.__dict__["layer"] = self.name
            raise

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The output's shape for `input_shape`, which includes the batch and may be a list. It builds the layer."""

        def symbol(shape: Any) -> Symbol:
            return symbol_of(Spec(checks.checked(title_of(self), "input_shape", shape, open_shape)), self)

        several = bool(input_shape) and isinstance(input_shape[0], list | tuple)
        return _shapes(self(list(map(symbol, input_shape)) if several else symbol(input_shape)))

    def _first_call(self) -> Call:
        for reference in self._calls:
            if call := reference():
                return call
        raise StateError(f"{title_of(self)} is not part of a built model, so it has no input or output yet.")

    @property
    def input(self) -> Any:
        """The symbolic input of the layer's first call."""
        call = self._first_call()
        return call.args[0] if call.args else call.outputs

    @property
    def output(self) -> Any:
        """The symbolic output of the layer's first call."""
        return self._first_call().outputs

    # Sublayers and weights

    def _sublayers(self) -> list["Layer"]:
        return list(dict.fromkeys(x for x in self._held((Layer, list, tuple, dict)) if isinstance(x, Layer)))

    def _matrix(self, weight: Variable) -> Matrix | None:
        """The layout of a weight of its own that can be quantized. `call` gives `note_inputs` what it multiplies."""
        return None

    def _linears(self) -> Linears:
        return Linears()

    @property
    def weights(self) -> list[Variable]:
        """Own weights, then own running statistics, then those of sublayers."""
        return list(weights_by_name(self).values())

    @property
    def trainable_weights(self) -> list[Variable]:
        """The weights that training changes."""
        return [weight for weight in self.weights if weight.trainable]

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """Frozen weights and running statistics."""
        return [weight for weight in self.weights if not weight.trainable]

    variables, trainable_variables, non_trainable_variables = weights, trainable_weights, non_trainable_weights

    def get_weights(self) -> list[Array]:
        """Copies of `weights`, as arrays."""
        return [weight.numpy() for weight in self.weights]

    def named_weights(self) -> dict[str, Array]:
        """Copies of the weights, by names such as "head/kernel"."""
        return {name: weight.numpy() for name, weight in weights_by_name(self).items()}

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Replace all weights by these `weights`, in the order of `get_weights`. On an error, none is changed."""
        if not isinstance(weights, Iterable) or isinstance(weights, str | dict):
            raise ArgumentTypeError(
                f"{title_of(self)}: `weights` must be a list of arrays, got {type(weights).__name__}."
            )
        values, own = list(weights), weights_by_name(self)
        if len(values) != len(own):
            hint = "" if self.built else " It is not built yet."
            raise ShapeError(f"{title_of(self)} has {len(own)} weights, got {len(values)}.{hint}")
        arrays = [weight.convert(value, name) for (name, weight), value in zip(own.items(), values, strict=True)]
        for weight, array in zip(own.values(), arrays, strict=True):
            weight.write(array)

    def count_params(self) -> int:
        """The number of values in all weights."""
        if not self.built:
            raise StateError(f"{title_of(self)} is not built yet, so it has no weights to count.")
        return sum(weight.size for weight in self.weights)

    def _changed(self, name: str, value: Any) -> None:
        settings.check_argument(self, name, value)
        if name != "trainable":
            return super()._changed(name, value)
        if value and any(x.packed for x in self.weights) and not any(x.adapter for x in self.weights):
            raise StateError(
                f"{title_of(self)} has quantized weights, which cannot train. "
                "Call model.dequantize() first, or train adapters with gg.lora."
            )
        for layer in walk(self):
            layer.__dict__["trainable"] = value
            for weight in own_weights(layer):
                set_trainable(weight, value)
        Edits.total += 1

    def _assigned(self, name: str, value: Any) -> None:
        settings.check_attribute(self, name, value)
        super()._assigned(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._freeze_if_frozen([value])

    def _held(self, kind: Any = object) -> list[Any]:
        """All that lies in its attributes of this kind."""
        # From a copy, since a trace in another thread may add one.
        return tree.leaves(
            [x for name, x in vars(self).copy().items() if isinstance(x, kind) and name not in BOOKKEEPING]
        )

    def _freeze_if_frozen(self, values: Iterable[Any]) -> None:
        """What a frozen layer takes in is frozen too."""
        for part in () if self.trainable else tree.leaves(list(values)):
            if isinstance(part, Layer) or (isinstance(part, Variable) and part.role == LOOSE):
                part.trainable = False

    @contextmanager
    def _making_parts(self) -> Iterator[None]:
        """Around `__init__` and `build`, which may add to a list or a dict with no assignment to say so."""
        known = set() if self.trainable else set(map(id, self._held(list | dict)))
        with trace.building():
            yield
        if not self.trainable:
            self._freeze_if_frozen(x for x in self._held(list | dict) if id(x) not in known)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name[0] != "_" and (why := absent.explanation("Model" if hasattr(type(self), "fit") else "Layer", name)):
                raise AttributeError(why)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_kept_call"} | {"_calls": []}
