"""What a step costs on Vulkan: nodes and bytes, which are the same on any device."""

import os
import re
import signal

import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.diagnostics.workloads import STANDARD
from ggnet.training.profiling import step_cost
from tests.helpers import integers, normal, python

pytestmark = pytest.mark.usefixtures("vulkan_device")


@pytest.mark.parametrize(
    ("name", "nodes", "megabytes"),
    [("mlp", 75, 24), ("cnn", 124, 261), ("lstm", 1118, 491), ("gru", 987, 393), ("transformer", 305, 351)],
)
def test_a_step_does_not_grow(name, nodes, megabytes):
    found = step_cost(STANDARD[name].model(gg, backend="vulkan"), *STANDARD[name].data(1))
    assert found[0] <= nodes and found[1] <= megabytes * 1e6


def test_ggml_counts_the_same_nodes_in_one_graph():
    code = """
        from ggnet.diagnostics.workloads import STANDARD
        from ggnet.training.profiling import step_cost
        model, data = STANDARD["mlp"].model(gg, backend="vulkan"), STANDARD["mlp"].data(1)
        print(step_cost(model, *data)[0])
        gg.Trainer(model).step(*data)
    """
    done = python(code, GGML_VK_SYNC_LOGGER="1", GGNET_TRIAL="0")
    assert re.findall(r"^(\d+) [A-Z]", done.stderr, re.MULTILINE) == list(map(str, range(int(done.stdout))))


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop", "sgd"])
def test_the_update_takes_the_same_nodes_for_any_number_of_weights(optimizer):
    def update_nodes(depth):
        hidden = [x for _ in range(depth) for x in (L.Dense(5), L.BatchNormalization())]
        model = gg.Sequential([gg.Input((5,)), *hidden])
        model.compile(optimizer, "mse", backend="vulkan")
        model.predict(normal(9, 5))
        table = model.profile(normal(9, 5), normal(9, 5), repeats=1)
        return table.calls[table.phase == "update"].sum()

    assert update_nodes(2) == update_nodes(6) < 45


def test_an_embedding_costs_only_its_update_for_each_further_word():
    def cost(words):
        model = gg.Sequential([gg.Input((50,)), L.Embedding(words, 8)])
        model.compile("sgd", "mse", backend="vulkan")
        table = model.profile(integers(words, 4, 50), normal(4, 50, 8), batch_size=4, repeats=1)
        return table.calls[table.op == "scatter_add"].sum()

    assert cost(1000) == cost(200_000) > 0


def test_ggml_fuses_neighbours():
    code = """
        x = gg.Input((256,))
        h = L.Dense(256)(L.RMSNormalization()(x))
        model = gg.Model(x, L.Add()([L.Dense(7)(y) for y in (x, h, h)]))
        assert_close(model.to("vulkan").predict(normal(1, 256)), model.to("cpu").predict(normal(1, 256)))
    """
    log = python(code, GGML_VK_PERF_LOGGER="1", GGNET_TRIAL="0").stderr
    assert "RMS_NORM_MUL" in log and "MUL_MAT_ADD" in log


@pytest.mark.skipif(not os.environ.get("GGNET_REQUIRE_VULKAN"), reason="The validation layers are on only in CI.")
def test_the_validation_layers_are_watching():
    code = """
        import ctypes
        loader, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
        loader.vkCreateInstance((ctypes.c_uint32 * 16)(1), None, ctypes.byref(instance))
        count, device = ctypes.c_uint32(1), ctypes.c_void_p()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), ctypes.byref(device))
        loader.vkGetPhysicalDeviceProperties(device, None)
    """
    assert python(code, check=False).returncode == -signal.SIGTRAP
