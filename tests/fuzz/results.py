"""The arrays of a run, under names that ggnet and Keras share, and how far two runs are apart."""

import re

import numpy as np

#: Of an array's largest value, or of 1 if that is more.
TOLERANCE = 1e-5


def weights_in(scope, layer_class):
    """In the order in which the script named their layers, since Keras may list a model's layers in another."""
    layers = [x for x in scope.values() if isinstance(x, layer_class)]
    return list({id(weight): weight for layer in layers for weight in layer.weights}.values())


def numbered(kind, arrays):
    return {f"{kind} {index}": x for index, x in enumerate(arrays)}


def logs_of(history, output_names):
    """With the outputs' numbers for their names, and without the numbers that keep the metrics' names apart."""
    logs = {}
    for key, values in history.history.items():
        stage, key = ("val ", key[4:]) if key.startswith("val_") else ("", key)
        if len(output_names) > 1 and (owners := [name for name in output_names if key.startswith(f"{name}_")]):
            owner = max(owners, key=len)
            key = f"{list(output_names).index(owner)} {key[len(owner) + 1 :]}"
        logs[f"log {stage}{re.sub(r'_[0-9]+$', '', key)}"] = np.array(values, float)
    return logs


def gap(a, b):
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape:
        return np.inf
    if a.dtype.kind == b.dtype.kind == "i":
        return 0.0 if np.array_equal(a, b) else np.inf
    a, b = a.astype(float), b.astype(float)
    if np.isfinite(a).all() != np.isfinite(b).all():
        return np.inf
    # Both must overflow or neither, but NaN spreads further where a mask multiplies than where it selects.
    finite = np.isfinite(a) & np.isfinite(b)
    return np.abs(a[finite] - b[finite]).max(initial=0) / np.abs(a[finite]).max(initial=1)


def gaps(a, b):
    """For each of the arrays of `a`."""
    return {name: gap(x, b[name]) if name in b else np.inf for name, x in a.items()}


def wide_gaps(a, b):
    return {name: size for name, size in gaps(a, b).items() if size > TOLERANCE}
