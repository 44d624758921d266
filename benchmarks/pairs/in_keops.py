"""The problems on the lazy tensors of KeOps, through its binding for PyTorch."""

from pykeops.torch import Vi, Vj

from benchmarks.pairs.problems import EPS, LENGTH


def squares(x, y):
    return Vi(x).sqdist(Vj(y))


def gaussian_sum(x, y):
    return (-squares(x, y) / EPS).exp().sum(1)[:, 0]


def kernel_product(x, y, v):
    return (-squares(x, y) / EPS).exp() @ v


def soft_minimum(x, y, g):
    return (Vj(g[:, None]) - squares(x, y) / EPS).logsumexp(1)[:, 0]


def nearest_neighbour(x, y):
    return squares(x, y).argmin(1)[:, 0]


def chamfer(x, y):
    """KeOps cannot differentiate a minimum, and advises indexing with `argmin`."""

    def one_way(a, b):
        return ((a - b[nearest_neighbour(a.detach(), b.detach())]) ** 2).sum(1).mean()

    return one_way(x, y) + one_way(y, x)


def gravity(x, mass):
    """KeOps defines `rsqrt` to be zero at zero, which masks the diagonal."""
    apart = Vj(x) - Vi(x)
    return mass[:, None] * (Vj(mass[:, None]) * apart.sqnorm2().rsqrt() ** 3 * apart).sum(1)


def coulomb(x, charge):
    return charge @ (squares(x, x).rsqrt() @ charge) / 2


def matern(x, y, weights):
    r = 3**0.5 / LENGTH * squares(x, y).sqrt()
    return ((1 + r) * (-r).exp()) @ weights
