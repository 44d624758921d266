"""The problems for `torch.compile`."""

import torch

from benchmarks.pairs.problems import EPS, LENGTH


def squares(x, y):
    """Inductor fuses the broadcast. In many dimensions the matrix product of `cdist` is faster."""
    return torch.cdist(x, y) ** 2 if x.shape[1] > 8 else ((x[:, None] - y) ** 2).sum(-1)


def gaussian_sum(x, y):
    return torch.exp(-squares(x, y) / EPS).sum(1)


def kernel_product(x, y, v):
    return torch.exp(-squares(x, y) / EPS) @ v


def soft_minimum(x, y, g):
    return torch.logsumexp(g - squares(x, y) / EPS, 1)


def nearest_neighbour(x, y):
    return squares(x, y).argmin(1)


def chamfer(x, y):
    both = squares(x, y)
    return both.min(1).values.mean() + both.min(0).values.mean()


def gravity(x, mass):
    apart = x - x[:, None]
    masked = (apart**2).sum(-1).masked_fill(torch.eye(len(x), dtype=torch.bool), torch.inf)
    return mass[:, None] * ((mass * masked.rsqrt() ** 3)[..., None] * apart).sum(1)


def coulomb(x, charge):
    distances = torch.linalg.vector_norm(x[:, None] - x, dim=-1)
    masked = distances.masked_fill(torch.eye(len(x), dtype=torch.bool), torch.inf)
    return (charge[:, None] * charge / masked).sum() / 2


def matern(x, y, weights):
    r = 3**0.5 / LENGTH * squares(x, y).sqrt()
    return ((1 + r) * torch.exp(-r)) @ weights
