"""ggnet's transforms, by PyTorch's reverse mode and plain loops."""

import contextlib

import torch
from keras import tree


def _fresh(x):
    """A new node, so that a derivative by it holds all other uses of `x` constant."""
    return x.clone().requires_grad_()


def _derivatives(y, xs, cotangent=None):
    if not y.requires_grad:
        return [torch.zeros_like(x) for x in xs]
    return torch.autograd.grad(y, xs, cotangent, create_graph=True, materialize_grads=True)


def value_and_grad(f, wrt=0, has_aux=False):
    def run(*args):
        args = list(map(_fresh, args))
        value = f(*args)
        sources = [args[one] if isinstance(one, int) else one.value for one in tree.flatten(wrt)]
        return value, tree.pack_sequence_as(wrt, _derivatives(value[0] if has_aux else value, sources))

    return run


def grad(f):
    return lambda *args: value_and_grad(f)(*args)[1]


def vjp(f, primals, cotangent):
    primals = list(map(_fresh, primals))
    y = f(*primals)
    return y, _derivatives(y, primals, cotangent)


def jvp(f, primals, tangents):
    """`vjp` is linear in its cotangent, so its own `vjp` is the transpose."""
    primals = list(map(_fresh, primals))
    y = f(*primals)
    cotangent = _fresh(torch.zeros_like(y))
    total = sum((a * b).sum() for a, b in zip(_derivatives(y, primals, cotangent), tangents, strict=True))
    return y, _derivatives(total, [cotangent])[0]


def vmap(f, in_axes=0, out_axes=0):
    def run(*args):
        pairs = list(zip(args, in_axes if isinstance(in_axes, tuple) else [in_axes] * len(args), strict=True))
        [count] = {x.shape[axis] for x, axis in pairs if axis is not None}
        rows = [f(*(x if axis is None else x.select(axis, row) for x, axis in pairs)) for row in range(count)]
        return torch.stack(rows, out_axes)

    return run


def vectorized_map(f, xs):
    return vmap(f)(xs)


def function(f, backend=None):
    return lambda *args: f(*(x if torch.is_tensor(x) else _tensor(x) for x in args))


def _tensor(array):
    x = torch.tensor(array)
    return x.double().requires_grad_() if x.is_floating_point() else x


def remat(f):
    return f


class GradientTape(contextlib.nullcontext):
    def __enter__(self):
        return self

    def watch(self, x):
        x.requires_grad_()

    def gradient(self, y, x):
        return _derivatives(y.sum(), [x])[0]

    def jacobian(self, ys, x):
        return torch.stack([self.gradient(y, x) for y in ys])
