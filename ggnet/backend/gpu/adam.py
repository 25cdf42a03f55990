"""Adam as ggml's one node, which works in place."""

from typing import Any

import numpy as np

from ggnet.backend.gpu.routines import Gpu, form, is_from, routine
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.views import View
from ggnet.graph.tensor import OUTPUT, Tensor, constant, outputs_of

#: ggml launches the shader along one axis of workgroups.
MOST_UPDATED = 1 << 24


def _settings(gpu: Gpu, rate: View, go: View, *numbers: float) -> View:
    """As ggml takes them. Where `go` is 0, the moments keep all that they have, and the rate is 0."""
    if (key := (_settings, rate, go, numbers)) not in gpu._known:
        beta_1, beta_2, epsilon = np.array(numbers, np.float32)
        # The shader takes 1 - beta in float32, which scales each moment. Its factors for the bias undo that.
        undoing = [(1 - beta) / (1 - float(np.float32(beta))) for beta in numbers[:2]]
        resting, change = np.array([[0, 1, 1, epsilon, 0, *undoing], [1, beta_1 - 1, beta_2 - 1, 0, 0, 0, 0]], "f")
        settings = gpu._combine("add", gpu._combine("multiply", gpu.constant(change), go), gpu.constant(resting))
        first = settings.strided((), ())
        gpu.elementwise("multiply", first, first, rate)
        gpu._known[key] = settings
    return gpu._known[key]  # type: ignore[no-any-return]


def _adam(gpu: Gpu, weight: View, g: View, m: View, v: View, rate: View, go: View, *numbers: float) -> list[View]:
    settings, g = Operand.of(_settings(gpu, rate, go, *numbers), 7), gpu.dense(g)
    # A copy is left out when its variable is replaced in place.
    weight, m, v = results = list(map(gpu.copied, (weight, m, v)))
    for first in range(0, g.size, MOST_UPDATED):
        operands = [Operand.of(x, min(MOST_UPDATED, g.size - first), shift=first) for x in (weight, g, m, v)]
        blocks = [x.block for x in results]
        gpu.emit(Instruction("opt_step_adamw", [g.block, settings.block], blocks, [*operands, settings]))
    return results


@form
def adam(weight: Tensor, g: Tensor, m: Tensor, v: Tensor, rate: Tensor, *numbers: float) -> Any:
    # Float32 has too few digits of a beta that is very near 1, so the stored moments would be far off.
    if any(abs(float(np.float32(beta)) - beta) > 2e-5 * (1 - beta) for beta in numbers[:2]):
        return None
    return routine(_adam, [weight, g, m, v, rate, constant(1.0)], [weight.shape] * 3, *numbers)


@form
def committed(go: Tensor, new: Tensor, old: Tensor) -> Tensor | None:
    if not (new.op is OUTPUT and is_from(step := new.inputs[0], _adam)):
        return None
    index = new.attrs["index"]
    return outputs_of(step.on([*step.inputs[:5], go]))[index] if old is step.inputs[(0, 2, 3)[index]] else None
