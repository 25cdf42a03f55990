"""Gives Keras the behaviour that docs/keras.md lists under "What differs on purpose", and ggnet's `>>`."""

import keras
import torch
from keras import layers, ops
from keras.src import metrics
from keras.src.backend import get_keras_mask, set_keras_mask
from keras.src.backend.torch import nn
from keras.src.models import functional
from keras.src.trainers import compile_utils

from tests.fuzz.oracle.backend import replaces

layers.Layer.__rrshift__ = lambda layer, x: layer(x)
keras.Sequential.__rshift__ = lambda model, part: model.add(part, rebuild=False) or model


@replaces(metrics)
def get(original, name):
    return metrics.RootMeanSquaredError(name) if name == "rmse" else original(name)


def cast(x, dtype):
    """A half is rounded, and arithmetic on it is in full precision, as is its gradient."""
    if dtype not in ("float16", "bfloat16"):
        return ops.cast(x, dtype)
    return x + ops.stop_gradient(ops.cast(ops.cast(x, dtype), "float64") - x)


@replaces(functional)
def operation_fn(original, op, **outer):
    """A `training` that a model was given where it was drawn holds."""
    run = original(op, **outer)
    return lambda *args, **own: (op if isinstance(op, keras.Model) and "training" in own else run)(*args, **own)


def _setting_later(make):
    """For a layer that refuses these arguments, or takes and forgets them."""

    def made(*args, activity_regularizer=None, trainable=True, **options):
        layer = make(*args, **options)
        layer.activity_regularizer, layer.trainable = activity_regularizer, trainable
        return layer

    return made


SimpleRNN, Discretization = map(_setting_later, (layers.SimpleRNN, layers.Discretization))


# Cross-entropies use the logits.


def _keeping_logits(activation, x, *args, **kwargs):
    y = activation(x, *args, **kwargs)
    y.logits = x
    return y


def _from_logits(loss, target, output, from_logits=False, **options):
    if hasattr(output, "logits") and not from_logits:
        output, from_logits = output.logits, True
    return loss(target, output, from_logits, **options)


for _name in ("softmax", "sigmoid"):
    replaces(nn, _name)(_keeping_logits)
for _name in ("binary", "categorical", "sparse_categorical"):
    replaces(nn, f"{_name}_crossentropy")(_from_logits)


# Masks


class Softmax(layers.Softmax):
    def call(self, inputs):
        return super().call(inputs)


@replaces(layers.GlobalAveragePooling1D, "call")
def _mean_of_steps(original, layer, inputs, mask=None):
    """A row of only padding gives zeros."""
    if mask is None:
        return original(layer, inputs)
    real = mask[..., None].double()
    return (inputs * real).sum(1, layer.keepdims) / real.sum(1, layer.keepdims).clamp(min=1)


def _without_mask(softmax, *args, **kwargs):
    """In Keras, the scores carry the attention mask on, as if it marked padding."""
    return softmax(*args, **kwargs).clone()


replaces(layers.MultiHeadAttention, "_masked_softmax")(_without_mask)
replaces(layers.GroupQueryAttention, "_masked_softmax")(_without_mask)


class RMSNormalization(layers.RMSNormalization):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def call(self, x):
        """The scale lies along `axis`."""
        axes = {one % x.ndim for one in self.axis}
        scale = ops.reshape(self.scale, [size if one in axes else 1 for one, size in enumerate(x.shape)])
        return ops.rms_normalization(x, scale, self.axis, self.epsilon)


def _with_own_mask(call, layer, sequences, **options):
    if options.get("mask") is None and (mask := get_keras_mask(sequences)) is not None:
        options["mask"] = mask
    return call(layer, sequences, **options)


replaces(layers.RNN, "__call__")(_with_own_mask)
replaces(layers.Bidirectional, "__call__")(_with_own_mask)


@replaces(layers.RNN)
def compute_mask(original, layer, inputs, mask):
    return original(layer, inputs, ops.flip(mask, 1) if layer.go_backwards and mask is not None else mask)


@replaces(layers.Bidirectional, "compute_mask")
def _mask_of_both(_, layer, inputs, mask):
    if mask is None or not layer.return_sequences:
        return None
    mask = ops.flip(mask, 1) if layer.forward_layer.go_backwards else mask
    return mask if layer.merge_mode else [mask, mask]


@replaces(layers.GroupQueryAttention)
def _compute_attention(attend, layer, *args, **kwargs):
    """With its scores, Keras gives zeros for a query that has nothing to attend to."""
    layer._return_attention_scores = True
    return attend(layer, *args, **kwargs)


class SpectralNormalization(layers.SpectralNormalization):
    """As on JAX: the gradient passes through the division, and the divided kernel is not stored."""

    def call(self, inputs, training=False):
        if not training:
            return self.layer(inputs)
        stored, (vector, divided) = self.kernel._value, self.normalized_weights()
        self.vector_u._value.data = vector
        self.kernel._value = divided
        outputs = self.layer(inputs)
        self.kernel._value = stored
        return outputs


# Weights and metrics


def _by_step(values, output):
    """Values for the first axes of an output, spread over all but its last."""
    return values.reshape(*values.shape, *[1] * (output.ndim - 1 - values.ndim)).expand(output.shape[:-1]).clone()


def _weights_of_steps(model, y, y_pred, sample_weight):
    """For each output, a weight for each step of each row."""
    if model.class_weight and model.training:
        labels = y.argmax(-1) if y.ndim == y_pred.ndim else y
        return sum((labels == n) * model.class_weight.get(n, 1.0) for n in range(y_pred.shape[-1]))
    if sample_weight is None:
        return None
    by_row = keras.tree.flatten(sample_weight)[0]
    return keras.tree.map_structure(lambda output: _by_step(by_row.double(), output), y_pred)


@replaces(keras.Model)
def fit(original, model, x, y, class_weight=None, **options):
    """Validation gives what a single batch gives, unless the model has a step of its own."""
    object.__setattr__(model, "class_weight", class_weight)
    return original(model, x, y, validation_batch_size=None if hasattr(model, "has_step") else 32, **options)


@replaces(keras.Model)
def compute_loss(original, model, x, y, y_pred, sample_weight=None, training=True):
    for output in keras.tree.flatten(y_pred):
        if (mask := get_keras_mask(output)) is not None:
            set_keras_mask(output, _by_step(mask, output))
    return original(model, x, y, y_pred, _weights_of_steps(model, y, y_pred, sample_weight))


@replaces(keras.Model)
def compute_metrics(original, model, x, y, y_pred, sample_weight=None):
    """They leave out the loss's `ignore_class`, and follow its `from_logits`."""
    scored = []
    for loss, labels, output in zip(*map(keras.tree.flatten, (model.loss, y, y_pred)), strict=True):
        mask, options = get_keras_mask(output), getattr(loss, "_fn_kwargs", {})
        if (ignored := options.get("ignore_class")) is not None:
            mask = (labels != ignored) & (True if mask is None else mask)
        is_binary = isinstance(loss, keras.losses.BinaryCrossentropy)
        scored.append(output.sigmoid() if is_binary and options["from_logits"] else output)
        set_keras_mask(scored[-1], mask)
    y_pred = keras.tree.pack_sequence_as(y_pred, scored)
    return original(model, x, y, y_pred, _weights_of_steps(model, y, y_pred, sample_weight))


@replaces(compile_utils.MetricsList)
def update_state(original, group, y_true, y_pred, sample_weight=None):
    """They get each step that is no padding as a row."""
    mask, steps = get_keras_mask(y_pred), y_pred.shape[:-1]
    real = torch.ones(steps, dtype=torch.bool) if mask is None else mask.expand(steps)
    if real.any():
        kept = y_pred[real]
        if hasattr(y_pred, "logits"):
            kept.logits = y_pred.logits[real]
        original(group, y_true[real], kept, None if sample_weight is None else sample_weight[real])
