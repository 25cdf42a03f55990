"""One layer that encodes all the columns of a table."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from ggnet import layers as L
from ggnet.base import checks, names, tree
from ggnet.base.checks import Count, OptionalCount
from ggnet.data.arrays import as_pandas, is_frame
from ggnet.data.sources import inputs_of, is_source
from ggnet.data.strings import as_strings
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.dtypes import FLOAT, INT, STRING, declared_or_string
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import symbols_in
from ggnet.models.model import AROUND_MODEL, Model, PathLike
from ggnet.tracing.results import Result

__all__ = ["FeatureSpace"]

_KINDS = (
    "float", "float_normalized", "float_rescaled", "float_discretized", "integer_categorical", "string_categorical",
    "integer_hashed", "string_hashed",
)  # fmt: skip
#: Keras adapts to single rows in batches of this many, and quantiles depend on that.
_BATCH = 32


class Feature(NamedTuple):
    dtype: str
    preprocessor: Any
    output_mode: str


class Cross(NamedTuple):
    feature_names: tuple[str, ...]
    crossing_dim: int
    output_mode: str

    @property
    def name(self) -> str:
        return "_X_".join(self.feature_names)


def _checked(argument: str, value: Any, check: checks.Check) -> Any:
    return checks.checked("FeatureSpace", argument, value, check)


def _named(name: str | None) -> dict[str, Any]:
    return {"name": name and f"{name}_preprocessor"}


def _needs_data(layer: Any) -> bool:
    if isinstance(layer, L.Discretization):
        return layer.num_bins is not None
    is_given = layer.get_config().get("mean") is not None or getattr(layer, "has_input_vocabulary", False)
    return hasattr(layer, "adapt") and not is_given


def _id_count(name: str, layer: Any) -> int:
    if hasattr(layer, "vocabulary_size"):
        return int(layer.vocabulary_size())
    if count := getattr(layer, "num_bins", None) or getattr(layer, "num_tokens", None):
        return int(count)
    if isinstance(layer, L.Discretization):
        return len(layer.bin_boundaries or ()) + 1
    raise ArgumentError(f'The feature {name!r} cannot be "one_hot": {title_of(layer)} has no known number of ids.')


class FeatureSpace(Layer):
    """Encodes a dict of columns, as one matrix or as a dict. Call `adapt` first.

    Shapes:
        input: a dict of columns, each (batch,) or (batch, 1)
        output: (batch, the widths of all features and crosses together), or a dict of (batch, width)

    Example:
        >>> space = gg.utils.FeatureSpace({"town": "string_categorical", "age": "float_normalized"})
        >>> columns = {"town": ["Bern", "Oslo", "Bern"], "age": [25, 61, 40]}
        >>> space.adapt(columns)
        >>> space(columns).shape
        (3, 4)
    """

    features: Annotated[Any, checks.instance_of(dict, "a dict of features by name")]
    """By each column's name, what a method such as `float_normalized` gives, or that method's name."""
    output_mode: Annotated[str, checks.one_of("concat", "dict")] = "concat"
    """"concat" gives one matrix: the features in the order of their names, and then the crosses. "dict" keeps them
    apart."""
    crosses: Annotated[Any, checks.optional(checks.sequence(checks.sequence(lambda item: item)))] = None
    """A list of tuples of features' names, or of what `cross` gives."""
    crossing_dim: OptionalCount = 32
    """The bins of a cross that is given as a tuple."""
    hashing_dim: Count = 32
    """The bins of a hashed feature that is given by name."""
    num_discretization_bins: Count = 32
    """The bins of a discretized feature that is given by name."""

    _takes_list = None
    _fixed = "features", "output_mode", "crosses", "crossing_dim", "hashing_dim", "num_discretization_bins"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.features:
            raise ArgumentError("FeatureSpace needs at least one feature.")
        vars(self)["features"] = {name: self._feature(name, value) for name, value in self.features.items()}
        vars(self)["crosses"] = list(map(self._cross, self.crosses or ()))
        self._crossers = {cross.name: L.HashedCrossing(cross.crossing_dim) for cross in self.crosses}

    def _feature(self, name: str, value: Any) -> Feature:
        if isinstance(value, tuple):
            return self.feature(*value)
        kind = _checked(f"features[{name!r}]", value, checks.one_of(*_KINDS))
        sizes = {"discretized": [self.num_discretization_bins], "hashed": [self.hashing_dim]}
        return getattr(self, kind)(*sizes.get(kind.partition("_")[2], ()), name=name)  # type: ignore[no-any-return]

    def _cross(self, value: Sequence[Any]) -> Cross:
        cross = self.cross(*value) if value and isinstance(value[0], tuple) else self.cross(value, self.crossing_dim)
        for name in cross.feature_names:
            if name not in self.features:
                raise ArgumentError(f"A cross has {name!r}, which is no feature. {names.suggest(name, self.features)}")
        return cross

    @property
    def preprocessors(self) -> dict[str, Any]:
        """The layer of each feature."""
        return {name: feature.preprocessor for name, feature in self.features.items()}

    def _columns(self, data: Any) -> dict[str, Any]:
        data = dict(as_pandas(data).items()) if is_frame(data) else data
        if not isinstance(data, Mapping):
            raise ArgumentTypeError(f"{title_of(self)} takes a dict of columns, got {type(data).__name__}.")
        if missing := [name for name in self.features if name not in data]:
            raise ArgumentError(f"The data for {title_of(self)} lacks the features {missing}.")
        return {name: data[name] for name in self.features}

    def _arrays(self, data: Any) -> dict[str, Array]:
        return {
            name: as_strings(x, f"the feature {name!r}") if self.features[name].dtype == STRING else np.asarray(x)
            for name, x in self._columns(data).items()
        }

    def adapt(self, dataset: Any) -> None:
        """Finds vocabularies, statistics and bins in `dataset`: a dict of columns, a frame, or a source of either."""
        parts = list(map(self._arrays, inputs_of(dataset, "dataset") if is_source(dataset) else [dataset]))
        for name, layer in self.preprocessors.items():
            if _needs_data(layer):
                batches = [part[name].reshape(-1, *part[name].shape[1:] or (1,)) for part in parts]
                whole = np.concatenate(batches)
                if not (is_source(dataset) and parts[0][name].ndim):
                    batches = np.split(whole, range(_BATCH, len(whole), _BATCH))
                layer.adapt(iter(batches) if isinstance(layer, L.Discretization) else whole)
        vars(self).pop("_drawn", None)
        self.get_encoded_features()

    @functools.cached_property
    def _drawn(self) -> Callable[[], Model]:
        """In a function, since a layer in an attribute would count as one of its own."""
        inputs = {name: L.Input((1,), dtype=feature.dtype, name=name) for name, feature in self.features.items()}
        return itertools.repeat(Model(inputs, self(inputs))).__next__

    def get_inputs(self) -> dict[str, Any]:
        """A symbolic input for each feature, to start a model with."""
        return dict(self._drawn().input)

    def get_encoded_features(self) -> Any:
        """What it makes of `get_inputs()`."""
        return self._drawn().output

    def __call__(self, data: Any, **kwargs: Any) -> Any:
        if trace.is_active() or symbols_in(data):
            return super().__call__(data, **kwargs)
        arrays = self._arrays(data)
        is_one_row = any(not x.ndim for x in arrays.values())
        arrays = {name: np.atleast_1d(x) for name, x in arrays.items()}
        results = self._drawn().predict(arrays, max(map(len, arrays.values())) or None, verbose=0)
        return tree.transform(lambda y: (y[0] if is_one_row else y).view(Result), results)

    def call(self, data: Any) -> Any:
        columns = {name: x if x.ndim > 1 else f.reshape(x, (-1, 1)) for name, x in self._columns(data).items()}
        plain = {name: self.features[name].preprocessor(columns[name]) for name in sorted(columns)}
        encoded = {name: self._finished(name, x, *self.features[name][1:]) for name, x in plain.items()}
        for cross in sorted(self.crosses, key=lambda cross: cross.name):
            layer = self._crossers[cross.name]
            ids = layer([plain[name] for name in cross.feature_names])
            encoded[cross.name] = self._finished(cross.name, ids, layer, cross.output_mode)
        return encoded if self.output_mode == "dict" else f.concatenate(list(encoded.values()), -1)

    def _finished(self, name: str, x: Tensor, layer: Layer, mode: str) -> Tensor:
        if mode == "one_hot":
            if x.dtype != INT:
                raise ArgumentError(f'The feature {name!r} cannot be "one_hot": {title_of(layer)} gives no integers.')
            return f.max(f.one_hot(x, _id_count(name, layer)), 1)
        if x.dtype == INT and self.output_mode == "concat":
            raise ArgumentError(f'The feature {name!r} gives ids. Make it "one_hot", or give output_mode="dict".')
        return x

    def save(self, filepath: PathLike) -> None:
        """Writes a file at `filepath` that `gg.load_model` opens."""
        from ggnet.formats.gguf.model_file import save_model

        save_model(self._drawn(), filepath, around={"feature_space": {}})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_drawn"}

    @classmethod
    def cross(cls, feature_names: Sequence[str], crossing_dim: int | None, output_mode: str = "one_hot") -> Cross:
        """The combinations of the ids of `feature_names`, hashed into `crossing_dim` bins.

        `output_mode` is "one_hot" or "int".
        """
        return Cross(
            _checked("feature_names", feature_names, checks.sequence(checks.text)),
            _checked("crossing_dim", crossing_dim, checks.count),
            _checked("output_mode", output_mode, checks.one_of("int", "one_hot")),
        )

    @classmethod
    def feature(cls, dtype: Any, preprocessor: Layer, output_mode: str) -> Feature:
        """A column of `dtype`, through the layer `preprocessor`. `output_mode` is "float", "int" or "one_hot"."""
        return Feature(
            _checked("dtype", dtype, declared_or_string),
            _checked("preprocessor", preprocessor, checks.instance_of(Layer, "a layer")),
            _checked("output_mode", output_mode, checks.one_of("float", "int", "one_hot")),
        )

    @classmethod
    def float_rescaled(cls, scale: Any = 1.0, offset: Any = 0.0, name: str | None = None) -> Feature:
        """Numbers times `scale` plus `offset`, through a `Rescaling` that is named after `name`."""
        return cls.feature(FLOAT, L.Rescaling(scale, offset, **_named(name)), "float")

    @classmethod
    def float_normalized(cls, name: str | None = None) -> Feature:
        """Numbers with mean 0 and variance 1, through a `Normalization` that is named after `name`."""
        return cls.feature(FLOAT, L.Normalization(**_named(name)), "float")

    @classmethod
    def float_discretized(
        cls, num_bins: int | None, bin_boundaries: Any = None, output_mode: str = "one_hot", name: str | None = None
    ) -> Feature:
        """Numbers in `num_bins` bins or between `bin_boundaries`, through a `Discretization` named after `name`.

        `output_mode` is "one_hot" or "int".
        """
        return cls.feature(FLOAT, L.Discretization(bin_boundaries, num_bins, **_named(name)), output_mode)

    @classmethod
    def integer_categorical(
        cls, max_tokens: int | None = None, num_oov_indices: int = 1, output_mode: str = "one_hot", name: Any = None
    ) -> Feature:
        """Integers as categories, through an `IntegerLookup` that is named after `name`.

        `max_tokens` and `num_oov_indices` go to that layer. `output_mode` is "one_hot" or "int".
        """
        return cls.feature(INT, L.IntegerLookup(max_tokens, num_oov_indices, **_named(name)), output_mode)

    @classmethod
    def string_categorical(
        cls, max_tokens: int | None = None, num_oov_indices: int = 1, output_mode: str = "one_hot", name: Any = None
    ) -> Feature:
        """Strings as categories, through a `StringLookup` that is named after `name`.

        `max_tokens` and `num_oov_indices` go to that layer. `output_mode` is "one_hot" or "int".
        """
        return cls.feature(STRING, L.StringLookup(max_tokens, num_oov_indices, **_named(name)), output_mode)

    @classmethod
    def integer_hashed(cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None) -> Feature:
        """Integers in `num_bins` bins, through a `Hashing` named after `name`. `output_mode` is "one_hot" or "int"."""
        return cls.feature(INT, L.Hashing(num_bins, **_named(name)), output_mode)

    @classmethod
    def string_hashed(cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None) -> Feature:
        """Strings in `num_bins` bins, through a `Hashing` named after `name`. `output_mode` is "one_hot" or "int"."""
        return cls.feature(STRING, L.Hashing(num_bins, **_named(name)), output_mode)

    @classmethod
    def float(cls, name: str | None = None) -> Feature:
        """Numbers as they are, through an `Identity` that is named after `name`."""
        return cls.feature(FLOAT, L.Identity(**_named(name)), "float")


AROUND_MODEL["feature_space"] = lambda model, _: model.layers[-1]
