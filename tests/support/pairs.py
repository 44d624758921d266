"""Reductions over all pairs, as people write them: of points `x` and `y`, and weights for `y`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jax.scipy.special import logsumexp


def clouds(n, m, dimensions=3, dtype=np.float32):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(count, dimensions)) / dimensions**0.5 for count in (n, m))
    return [np.asarray(array, dtype) for array in (x, y, rng.uniform(0.5, 1.5, m))]


def types(n, m, dimensions=3):
    shapes = (n, dimensions), (m, dimensions), (m,)
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def squares(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gaussian(x, y):
    return jnp.exp(-squares(x, y) / 0.7)


def chamfer(x, y, w):
    both = squares(x, y)
    return both.min(1).mean() + (both.min(0) * w).mean()


def gravity(x, y, w):
    apart = y - y[:, None]
    return (apart * (w * ((apart * apart).sum(-1) + 0.1) ** -1.5)[..., None]).sum(1)


def coulomb(x, y, w):
    itself = jnp.eye(len(y), dtype=bool)
    distances = jnp.linalg.norm(jnp.where(itself[..., None], 1, y[:, None] - y), axis=-1)
    return jnp.where(itself, 0, w[:, None] * w / (distances + 0.5)).sum()


def triangle(x, y, w):
    return jnp.triu(w * gaussian(y, y), 1).sum()


def biot_savart(x, y, w):
    apart = x[:, None] - y
    field = jnp.cross(w[:, None] * y, apart)
    return (field / ((apart**2).sum(-1, keepdims=True) + 0.1) ** 1.5).sum(1)


def stokeslet(x, y, w):
    apart = x[:, None] - y
    r = jnp.sqrt((apart**2).sum(-1) + 0.1)[..., None, None]
    tensor = jnp.eye(3, dtype=x.dtype) / r + apart[..., :, None] * apart[..., None, :] / r**3
    return jnp.einsum("ijab,jb->ia", tensor, y * w[:, None])


def two_vmaps(x, y, w):
    def kernel(a, b):
        return 1 / (1 + jnp.dot(a - b, a - b))

    return jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(y))(x) @ w


def by_products(x, y, w):
    return jnp.exp(2 * x @ y.T - (x * x).sum(1)[:, None] - (y * y).sum(1)) @ w


def batches(x, y, w):
    x, y = x.reshape(2, -1, x.shape[1]), y.reshape(2, -1, y.shape[1])
    return (jnp.exp(-((x[:, :, None] - y[:, None]) ** 2).sum(-1)) * w.reshape(2, 1, -1)).sum(2)


def mixture(x, y, w):
    each = jax.scipy.stats.norm.logpdf(x[:, None], y, w[:, None]).sum(-1)
    return logsumexp(each + jax.nn.log_softmax(w), 1).mean()


def mahalanobis(x, y, w):
    apart, metric = x[:, None] - y, jnp.eye(x.shape[1], dtype=x.dtype) + y.T @ y / len(y)
    return jnp.exp(-jnp.einsum("ija,ab,ijb->ij", apart, metric, apart)) @ w


def periodic(x, y, w):
    apart = x[:, None] - y
    r2 = ((apart - 2 * jnp.round(apart / 2)) ** 2).sum(-1)
    return jnp.where(r2 < 0.5, w * (0.5 - r2) ** 4, 0).sum(1)


def features(x, y, w):
    r = jnp.sqrt(squares(x, y) + 0.1)
    return jnp.tanh(jnp.exp(-((r[..., None] - w[:4]) ** 2)) @ y[:4]).mean(1)


def network(x, y, w):
    """A kernel that kept no layer would repeat the first for each path through the others."""
    hidden = jnp.tanh((x[:, None] - y) @ y[:8].T)
    for layer in range(4):
        hidden = jnp.tanh(hidden @ (jnp.sin(w[:8, None] * (layer + 3) + 9 * w[8:16]) / 2))
    return hidden.mean(1)


FORMULAS = {
    "sum": lambda x, y, w: (gaussian(x, y) * w).sum(1),
    "mean of columns": lambda x, y, w: gaussian(x, y).mean(0) * w,
    "both axes": lambda x, y, w: (gaussian(x, y).sum(0) * w, gaussian(x, y).sum(1)),
    "maximum": lambda x, y, w: (w * abs(x[:, None] - y).sum(-1)).max(1),
    "logsumexp": lambda x, y, w: logsumexp(w - squares(x, y) / 0.3, 1),
    "logsumexp of columns": lambda x, y, w: logsumexp(w - squares(x, y) / 0.3, 0),
    "logsumexp of all": lambda x, y, w: logsumexp(w - squares(x, y)),
    "softmax": lambda x, y, w: jax.nn.softmax(-w * squares(x, y)) @ y,
    "product": lambda x, y, w: gaussian(x, y) @ jnp.stack([w, w * w], 1),
    "product from the left": lambda x, y, w: x.T @ gaussian(x, y) * w,
    "shared parameter": lambda x, y, w: jnp.exp(-squares(x / w[:1], y / w[:1]) * w[1]).sum(),
    "one dimension": lambda x, y, w: (w * jnp.cos(x[:, 0, None] - y[:, 0])).mean(1),
    "flattened": lambda x, y, w: (w * gaussian(x, y)).ravel().sum(),
    "by component": lambda x, y, w: jnp.hypot(x[:, :1] - y[:, 0], x[:, 1:2] - y[:, 1] + 9) @ w,
    "listed components": lambda x, y, w: jnp.sin((x[:, None] - y)[..., [1, 0]]).prod(-1) @ w,
    "shifted": lambda x, y, w: (gaussian(x, y)[1:, :-1] * gaussian(x, y)[:-1, 1:]) @ w[1:],
    "gradient inside": lambda x, y, w: jax.grad(lambda x: (gaussian(x, y) @ w).sum())(x),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            *(chamfer, gravity, coulomb, triangle, biot_savart, stokeslet, two_vmaps),
            *(by_products, batches, mixture, mahalanobis, periodic, features, network),
        )
    },
}
INDICES = {
    "argmin": lambda x, y, w: (w * squares(x, y)).argmin(1),
    "argmax of columns": lambda x, y, w: jnp.linalg.norm(x[:, None] - y, axis=-1).argmax(0),
    "count": lambda x, y, w: (squares(x, y) < w).sum(1, dtype=np.int32),
    "any": lambda x, y, w: (squares(x, y) < w / 50).any(1),
}


def _sinkhorn(cost, g):
    f = -0.5 * logsumexp((g - cost) / 0.5, 1)
    return -0.5 * logsumexp((f[:, None] - cost) / 0.5, 0)


def _rounds(step, start, count=3):
    return lax.fori_loop(0, count, lambda _, state: step(state), start)


def online(x, y, w):
    return _rounds(lambda g: _sinkhorn(squares(x, y), g), w)


def stored(x, y, w):
    cost = squares(x, y)
    return _rounds(lambda g: _sinkhorn(cost, g), w)


def checkpointed(x, y, w):
    cost = squares(x, y)
    return _rounds(jax.checkpoint(lambda g: _sinkhorn(cost, g)), w)


def nested(x, y, w):
    cost = squares(x, y)
    return _rounds(lambda g: 0.5 * _rounds(lambda g: _sinkhorn(cost, g), g, 2), w, 2)


def branches(x, y, w):
    cost = squares(x, y)
    return lax.cond(w[0] > 0, lambda: _sinkhorn(cost, w), lambda: cost.mean(0))


def scaling(x, y, w):
    kernel = gaussian(x, y)
    return _rounds(lambda v: w / (kernel.T @ (1 / (kernel @ v))), w)


def dynamics(x, y, w):
    return _rounds(lambda y: y + gravity(x, y, w) / (20 * len(y)), y)


def regression(x, y, w):
    kernel = gaussian(y, y)
    weights, _ = cg(lambda v: kernel @ v / len(y) + v, w, maxiter=6, tol=0)
    return gaussian(x, y) @ weights


def unrolled(x, y, w):
    cost = squares(x, y)
    return _sinkhorn(cost, _sinkhorn(cost, w))


def until_it_settles(x, y, w):
    cost = squares(x, y)
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, _sinkhorn(cost, c[1])), (0, w))[
        1
    ]


LOOPS = {
    function.__name__: function
    for function in (
        online,
        stored,
        checkpointed,
        nested,
        branches,
        scaling,
        dynamics,
        regression,
        unrolled,
    )
}


def scalar(function):
    """A number that depends on each result, with no symmetry that would cancel a gradient."""

    def total(*arrays):
        results = [x.ravel() for x in jax.tree.leaves(function(*arrays))]
        return sum((x * jnp.linspace(0.5, 1.5, len(x), dtype=x.dtype)).sum() for x in results)

    return total


def gradients(function):
    return jax.grad(scalar(function), (0, 1, 2))


# Each takes `fuse` or `jit`, and a function.
WAYS = {
    "forward": lambda wrap, f: wrap(f),
    "fuse of grad": lambda wrap, f: wrap(gradients(f)),
    "grad of fuse": lambda wrap, f: jax.jit(gradients(wrap(f))),
    "fuse of second": lambda wrap, f: wrap(gradients(gradients(f))),
    "second of fuse": lambda wrap, f: jax.jit(gradients(gradients(wrap(f)))),
}
