"""Move a ring of points onto a heart by optimal transport, with no matrix of distances in memory.

Run it with `make sinkhorn`. Under `jax.jit` the same functions would hold all the pairs at once.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from tqdm import tqdm

import jax_ops as ops

# The blur, as a squared distance. A wide one converges at once, and starts the next off well.
FIRST_EPS, LAST_EPS = 4.0, 0.01
# Going a little further than each step asks converges faster.
OVERSHOOT = 1.5


def soft_minimum(x, y, g, eps):
    """For each point of `x`, a smooth minimum over `y` of the squared distance less `g`."""
    squares = ((x[:, None] - y) ** 2).sum(-1)
    return -eps * (logsumexp((g - squares) / eps, 1) - jnp.log(len(y)))


@ops.fuse
def sinkhorn_step(x, y, g, eps):
    """The next potential of `y`: fit the mass that leaves `x`, then the mass that reaches `y`."""
    f = soft_minimum(x, y, g, eps)
    return soft_minimum(y, x, f, eps)


def transport_cost(x, y, g, eps):
    """At the best `g` its own change adds nothing to the gradient, so the steps need none."""
    return soft_minimum(x, y, g, eps).mean() + g.mean()


def ring(u, v):
    return (u**2 + v**2 > 0.5) & (u**2 + v**2 < 1.2)


def heart(u, v):
    return (u**2 + v**2 - 1) ** 3 < u**2 * v**3


def cloud(shape, points, centre, rng):
    """Points spread evenly over a shape."""
    square = rng.uniform(-1.3, 1.3, (10 * points + 100, 2))
    return jnp.asarray(square[shape(*square.T)][:points] + centre, jnp.float32)


def draw(path, x, y, gradient):
    from matplotlib.figure import Figure

    # A point has the mass 1 / n, so this is its way to where the plan sends it, on average.
    way = -len(x) / 2 * gradient
    dots = {"s": min(20, 20_000 / len(x)), "linewidths": 0}
    colours = np.arctan2(*(x - x.mean(0)).T)
    panels = {"The two clouds": 0, "Half-way along the gradient": 0.5, "All the way": 1}
    figure = Figure((12, 2.6), layout="constrained")
    row = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, part) in zip(row, panels.items(), strict=True):
        axes.scatter(*y.T, color="silver", **dots)
        axes.scatter(*(x + part * way).T, c=colours, cmap="hsv", **dots)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=50_000, help="in each cloud")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--picture", type=Path, default=Path("build/sinkhorn.png"))
    options = parser.parse_args(arguments)
    if min(options.points, options.steps) < 1:
        parser.error("--points and --steps must be at least 1")

    rng = np.random.default_rng(0)
    x, y = cloud(ring, options.points, (-1.3, 0), rng), cloud(heart, options.points, (1.3, 0), rng)
    g = jnp.zeros(len(y))

    # The blur narrows for three quarters of the steps, and then stays.
    schedule = np.geomspace(FIRST_EPS, LAST_EPS / 8, options.steps).clip(LAST_EPS)
    for eps in tqdm(schedule.tolist(), "Sinkhorn", unit="step"):
        g += OVERSHOOT * (sinkhorn_step(x, y, g, eps) - g)
        g.block_until_ready()

    # One more step tells how much mass reaches each point of `y`, as a multiple of its share.
    arriving = jnp.exp((g - sinkhorn_step(x, y, g, eps)) / eps)
    cost_and_gradient = jax.value_and_grad(transport_cost)
    cost, gradient = ops.fuse(cost_and_gradient)(x, y, g, eps)
    print(f"Transport cost: {cost:.4f}")
    print(f"Marginal error: {jnp.abs(arriving - 1).mean():.2%} of the mass")
    for wrap in (ops.fuse, jax.jit):
        memory = wrap(cost_and_gradient).lower(x, y, g, eps).compile().memory_analysis()
        print(f"Temporaries under {wrap.__name__}: {memory.temp_size_in_bytes / 2**20:,.2f} MiB")

    draw(options.picture, x, y, gradient)
    print(f"Drew {options.picture}")


if __name__ == "__main__":
    main()
