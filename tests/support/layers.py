"""Functions of a layer, for any framework to transform."""


def call(layer, x):
    return layer(x)


def total(layer, x):
    return layer(x).sum()


def norm_total(norm, x):
    return (norm(x) * x).sum()
