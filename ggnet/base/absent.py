"""Keras's names that ggnet lacks, each with the nearest thing. docs/keras-missing.md is made from these tables."""

from collections.abc import Iterable

from ggnet.base import names

_PRETRAINED = "Use `gg.pretrained.load`. Or save the model from Keras, and open the file with `gg.load_model`."
_STATELESS = "`gg.function` and `gg.grad` read and assign weights by themselves."
_QUANTIZE = "Use `gg.quantize`."
_HOOKS = "`save` stores a layer's weights, arguments and changed attributes by itself."
_INTERNAL = "It is a part of Keras's own machinery."
_VERBOSE = "Pass `verbose`."
_OF_LAYERS = {
    "add_metric": "Keep a metric as an attribute, and update it in `call`.",
    "build_from_config get_build_config load_own_variables save_own_variables": _HOOKS,
    "compute_output_spec symbolic_call": "Call it on a `gg.Input`, or use `compute_output_shape`.",
    "input_dtype": "Use `compute_dtype`.",
    "metrics_variables": "Use `model.metrics`.",
    "path": "Weights have a `path`, and `named_weights` gives all of them.",
    "quantization_mode quantize quantized_build quantized_call": _QUANTIZE,
    "rematerialized_call": "Use `gg.remat`.",
    "stateless_call": _STATELESS,
}

#: By module or class: the names of Keras 3.15.1, and what to do without them.
ABSENT: dict[str, dict[str, str]] = {
    "": {
        "applications": _PRETRAINED,
        "FloatDTypePolicy dtype_policies": "Use `gg.mixed_precision`.",
        "Function Operation": "Use `gg.Model` and `gg.Layer`.",
        "Quantizer quantizers": _QUANTIZE,
        "RematScope": "Wrap the layers in `gg.remat`.",
        "StatelessScope SymbolicScope": _STATELESS,
        "device": "Use `model.to`.",
        "distillation": "Write a `train_step`, as in examples/distiller.py.",
        "distribution": 'Use `fit(distribute="mpi")`.',
        "name_scope": "Weights are named after their layers.",
        "legacy src": _INTERNAL,
        "visualization": "Use matplotlib.",
        "wrappers": "Use `gg.sklearn`.",
    },
    "layers": {
        "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper": "Other frameworks' code cannot run. Write a `gg.Layer`.",
        "MaxNumBoundingBoxes": "Pad the boxes with `utils.pad_sequences`.",
    },
    "ops": {
        "eig eigh lstsq matrix_rank pinv svd": "Use `numpy.linalg` on arrays. In a `call`, there are `qr` and `solve`.",
        "gcd lcm nextafter view": "Use NumPy's, on arrays.",
        "polar view_as_complex view_as_real": "There are no complex tensors. Keep the two parts apart, as `fft` does.",
        "vectorize": "Use `vectorized_map` or `gg.vmap`.",
    },
    "optimizers": {
        "MultiOptimizer OptimizerMap": "Apply several optimizers in a `train_step`.",
        "legacy": "Use the optimizers of `gg.optimizers`.",
    },
    "callbacks": {
        "OrbaxCheckpoint": "Use `ModelCheckpoint` or `BackupAndRestore`.",
        "RemoteMonitor": "Send the logs from a `LambdaCallback`.",
    },
    "utils": {
        "Config": "Use a dict.",
        "bounding_boxes": "Use `gg.ops`.",
        "disable_interactive_logging enable_interactive_logging is_interactive_logging_enabled": _VERBOSE,
        "get_source_inputs": "Use `model.inputs`.",
        "legacy": _INTERNAL,
        "model_to_dot": "Use `plot_model`.",
    },
    "saving": {"KerasFileEditor": "Load the model, and use `named_weights` and `set_weights`."},
    "backend": {
        "get_uid": "Layers number their own names.",
        "result_type": "Use `numpy.result_type`.",
        "set_epsilon": "Layers and optimizers take their own `epsilon`.",
    },
    "config": {
        "disable_flash_attention enable_flash_attention is_flash_attention_enabled": "Attention picks its own form.",
        "disable_interactive_logging enable_interactive_logging is_interactive_logging_enabled": _VERBOSE,
        "enable_traceback_filtering is_traceback_filtering_enabled": "Tracebacks are never filtered.",
        "is_nnx_enabled set_backend": "The backend is ggml. `model.to` chooses the device.",
        "max_epochs max_steps_per_epoch set_max_epochs set_max_steps_per_epoch": "Pass `epochs` and `steps_per_epoch`.",
        "set_epsilon": "Layers and optimizers take their own `epsilon`.",
    },
    "tree": {
        "MAP_TO_NONE assert_same_paths lists_to_tuples map_shape_structure map_structure_up_to traverse": (
            "Use `map_structure` and `flatten_with_path`."
        )
    },
    "Layer": _OF_LAYERS | {"metrics": "Use `model.metrics`."},
    "Model": {
        **_OF_LAYERS,
        "compile_from_config get_compile_config": "`save` stores the arguments of `compile` by itself.",
        "compute_loss_and_updates stateless_compute_loss jax_state_sync": _STATELESS,
        "get_quantization_layer_structure": _QUANTIZE,
        "get_state_tree set_state_tree": "Use `named_weights`, or a `Trainer`'s `snapshot` and `restore`.",
        "jit_compile run_eagerly": "Every step is compiled.",
        "make_predict_function make_test_function make_train_function": "Steps are compiled on first use.",
    },
}
#: Keras 2's, which Keras 3 lacks too, but many programs still use.
DROPPED: dict[str, dict[str, str]] = {
    "layers": {
        "experimental": "Its layers are in `gg.layers`.",
        "CuDNNGRU CuDNNLSTM": "Use `GRU` and `LSTM`.",
        "RandomHeight RandomWidth": "Use `RandomZoom`, which keeps the size.",
        "ThresholdedReLU": "Use `ReLU(threshold=...)`.",
    },
    "utils": {"np_utils vis_utils": "Its functions are in `gg.utils`."},
    "backend": {
        "conv1d conv2d conv3d depthwise_conv2d pool2d pool3d resize_images separable_conv2d": "Use `gg.ops`.",
        "ctc_batch_cost ctc_decode": "Use `ops.ctc_loss` and `ops.ctc_decode`.",
        "dropout in_top_k map_fn rnn": "Use `random.dropout`, and `in_top_k`, `map` and `scan` of `gg.ops`.",
        "function gradients": "Use `gg.function` and `gg.grad`.",
        "update update_add update_sub variable": "Use `gg.Variable`, and its `assign`.",
    },
    "preprocessing.image": {
        "apply_affine_transform random_brightness random_rotation random_shear random_shift random_zoom": (
            "Use an `ImageDataGenerator`'s `apply_transform` and `random_transform`."
        ),
        "DirectoryIterator Iterator NumpyArrayIterator": "Use an `ImageDataGenerator`, or subclass `utils.PyDataset`.",
    },
    "preprocessing.sequence": {"make_sampling_table skipgrams": "Draw the pairs of words with NumPy."},
    "Model": {"evaluate_generator fit_generator predict_generator": "`fit`, `evaluate` and `predict` take generators."},
}


def explanation(place: str, name: str) -> str | None:
    """For a name of Keras's that the module or class at `place` lacks."""
    place = place.removeprefix("ggnet").lstrip(".")
    # The modules inside `ops` only group its functions.
    key = "ops" if place.startswith("ops.") else place
    for table, owner in ((ABSENT, "Keras has"), (DROPPED, "Keras 2 had")):
        for group, advice in table.get(key, {}).items():
            if name in group.split():
                return f"{owner} `{f'{place}.{name}'.lstrip('.')}`, but ggnet does not. {advice}"
    return None


def refusal(module: str, name: str, known: Iterable[str]) -> AttributeError:
    """For any name that a public module lacks."""
    return AttributeError(explanation(module, name) or f"{module} has no {name!r}. {names.suggest(name, known)}")
