"""Trains, saves, quantizes and exports with the installed ggnet, and checks which libraries did the work."""

import argparse
import platform
import warnings
from pathlib import Path

import ggnet as gg
from ggnet.backend import libraries
from ggnet.backend.cpu import kernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="auto")
parser.add_argument("--cpu", nargs=2, metavar=("GGML", "KERNELS"), help="the variants that must be chosen")
parser.add_argument("--bare", action="store_true", help="the system must lack libvulkan and libgomp")
arguments = parser.parse_args()
# So that missing kernels fail too.
warnings.simplefilter("error")

penguins = gg.datasets.penguins().dropna()
for cpu_kernels in (False, True) if arguments.backend != "vulkan" else (True,):
    gg.configure(cpu_kernels=cpu_kernels, threads=2)
    gg.utils.set_random_seed(0)
    # Wide enough for threads and for blocks of quantized weights.
    model = gg.Sequential([gg.layers.Dense(128, "relu"), gg.layers.Dense(128, "relu"), gg.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", backend=arguments.backend)
    model.fit("species ~ . - year", data=penguins, epochs=6, batch_size=64, verbose=0)
    assert model.backend.startswith(arguments.backend) or arguments.backend == "auto", model.backend
    gg.quantize(model, "q8_0").save("model.gguf")
    accuracy = (gg.load_model("model.gguf").predict_classes(penguins) == penguins["species"]).mean()
    assert accuracy > 0.95, accuracy
gg.export_c(gg.Sequential([gg.Input((4,)), gg.layers.Dense(2)]), "c", name="net")

chosen = [libraries.library_path("cpu").stem.rpartition("-")[2], kernels.library().name]
assert chosen == (arguments.cpu or chosen), chosen
if arguments.bare:
    assert str(libraries.library_path("base").with_name("libgomp.so.1")) in Path("/proc/self/maps").read_text()
    try:
        model.to("vulkan")
    except gg.errors.BackendError as error:
        assert "loader is missing" in str(error), error
    else:
        raise AssertionError("Vulkan started without its loader.")
print(f"Python {platform.python_version()} on {model.backend}, with {' and '.join(chosen)}: accuracy {accuracy:.3f}")
