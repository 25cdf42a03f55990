"""Makes Keras on PyTorch compute in float64, and as Keras on JAX does where the two disagree."""

import functools

import keras
import numpy as np
import torch
from keras.src.backend.torch import core, nn
from keras.src.backend.torch import numpy as torch_numpy
from keras.src.layers.rnn import rnn as rnn_layer
from keras.src.ops import nn as keras_nn
from keras.src.ops.numpy import GetItem

assert keras.backend.backend() == "torch", "Keras was imported before the worker chose its backend."
torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
keras.config.disable_traceback_filtering()
keras.config.set_floatx("float64")
# Keras's promotion ends at "float32".
core.TORCH_DTYPES["float32"] = torch.float64
torch.Tensor.float = torch.Tensor.double
# Or norms over inner axes go to a kernel of PyTorch's that takes the last ones.
keras_nn.is_continuous_axis = lambda axis: False


def replaces(owner, name=None):
    """Puts a function in place of `owner`'s of that name. It gets the one that it replaces as its first argument."""

    def replace(function):
        original = getattr(owner, name or function.__name__)
        # Keras reads the signatures of a layer's methods.
        new = functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs))
        setattr(owner, name or function.__name__, new)

    return replace


@replaces(nn)
def leaky_relu(_, x, negative_slope=0.2):
    """At 0 it has the slope 1, as on JAX."""
    return torch.where(x >= 0, x, x * negative_slope)


@replaces(nn)
def moments(_, x, axes, keepdims=False, synchronized=False):
    """Keras subtracts two means, which would make a sound model look sensitive to rounding."""
    deviations = x - x.mean(axes, keepdim=True)
    return x.mean(axes, keepdim=keepdims), deviations.square().mean(axes, keepdim=keepdims)


@replaces(torch_numpy)
def floor(original, x):
    """It has no gradient, where PyTorch's has zeros. So the weights before it do not decay."""
    return original(x).detach()


@replaces(nn)
def one_hot(original, x, num_classes, axis=-1, dtype=None, sparse=False):
    return original(x, num_classes, axis, dtype or "float64", sparse)


@replaces(nn)
def sparse_categorical_crossentropy(original, labels, output, from_logits=False, axis=-1):
    """PyTorch's gradient fails at some ranks."""
    return original(labels.flatten(), output.flatten(0, -2), from_logits).reshape(output.shape[:-1])


@replaces(GetItem)
def call(_, op, x, key):
    """PyTorch has no slices that run backwards."""
    places = np.arange(x.numel()).reshape(x.shape)[tuple(key) if isinstance(key, list) else key]
    return x.flatten()[torch.tensor(places.copy())]


def _padded(x, sizes, strides, value):
    margins = [0, 0]
    for length, size, stride in reversed(list(zip(x.shape[1:-1], sizes, strides, strict=True))):
        total = max((-(-length // stride) - 1) * stride + size - length, 0)
        margins += [total // 2, total - total // 2]
    return torch.nn.functional.pad(x, margins, value=value)


@replaces(nn)
def average_pool(pool, x, sizes, strides, padding, data_format):
    """On PyTorch, uneven padding repeats the edge and counts it."""
    if padding == "valid":
        return pool(x, sizes, strides, padding, data_format)
    total, count = (pool(_padded(y, sizes, strides, 0), sizes, strides) for y in (x, torch.ones_like(x)))
    return total / count


@replaces(rnn_layer.backend)
def rnn(_, step, inputs, states, go_backwards=False, mask=None, zero_output_for_mask=False, **unused):
    """A masked step keeps the states, and repeats the output."""
    outputs, order = [], range(inputs.shape[1])
    for time in reversed(order) if go_backwards else order:
        output, new = step(inputs[:, time], states)
        new = keras.tree.pack_sequence_as(states, keras.tree.flatten(new))
        if mask is not None:
            last = outputs[-1] if outputs else 0 if keras.tree.is_nested(states[0]) or len(states) > 2 else states[0]

            def chosen(real, other, time=time):
                return torch.where(mask[:, time].reshape(-1, *[1] * (real.ndim - 1)), real, other)

            output = chosen(output, 0 if zero_output_for_mask else last)
            new = keras.tree.map_structure(chosen, new, states)
        outputs.append(output)
        states = new
    return outputs[-1], torch.stack(outputs, 1), states


@replaces(keras.Model)
def train_step(_, model, data):
    """Keras's own fails if the loss depends on no weight."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    y_pred = model(x, training=True)
    loss = model.compute_loss(x, y, y_pred, sample_weight)
    model._loss_tracker.update_state(loss, sample_weight=len(keras.tree.flatten(x)[0]))
    if loss.requires_grad and (weights := model.trainable_weights):
        gradients = torch.autograd.grad(loss, [weight.value for weight in weights], allow_unused=True)
        if any(x is not None for x in gradients):
            with torch.no_grad():
                model.optimizer.apply([x if x is None else x.clone() for x in gradients], weights)
    with torch.no_grad():
        return model.compute_metrics(x, y, y_pred, sample_weight)


# The first batch builds the losses and metrics as well, and far sooner.
keras.Model._symbolic_build = lambda *args, **kwargs: None
