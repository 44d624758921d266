"""Comparing `dynamic_quantize` with NumPy, given that a GPU's division is only within 2 ULP."""

import numpy as np

from benchmarks.reference import chains, oracle

_ULP = float(np.finfo(np.float32).eps)


def verify(results, x, **options):
    """Raise unless `results` are the codes and parameters of `x`. One next to a tie may move."""
    values, scale, offset, *divisor = oracle.dynamic_quantize(x, **options)
    chains.assert_close(results[1], scale)
    if scale.dtype == np.float32:
        np.testing.assert_allclose(results[1], scale, rtol=2 * _ULP)
    if options["integer_offset"]:
        assert [(y.shape, y.dtype) for y in results] == [
            (y.shape, y.dtype) for y in (values, scale, offset)
        ]
        assert options["axis"] == -1
        return _verify_with_integer_offset(*results, x, options["group_size"] or x.shape[-1])
    chains.assert_close(results[0], values)
    if divisor:
        np.testing.assert_allclose(results[2], divisor[0], rtol=2 * _ULP)
    if options["asymmetric"]:
        # The offset is top - hi * r, and takes on the error of the product.
        top = oracle.CODE_RANGES[options["dtype"]][1]
        np.testing.assert_allclose(top - results[2], top - offset, 4 * _ULP, top * _ULP)


@oracle.quietly
def _verify_with_integer_offset(values, scale, offset, x, group_size):
    """An offset on a tie takes all the codes of its slice along, so these are judged against it.

    Such ties are common: `lo == -hi` gives 127.5.
    """
    bottom, top = oracle.CODE_RANGES[values.dtype.name]
    x, columns = x.astype(np.float64), np.arange(x.shape[-1])
    lo = np.minimum.reduceat(np.minimum(x, 0), columns[::group_size], -1)
    usable, group = scale > 0, columns // group_size
    _assert_either(offset, bottom + _roundings(-lo / scale), usable, "offsets")
    codes = np.clip(_roundings(x / scale[..., group]) + offset[..., group], bottom, top)
    _assert_either(values.astype(np.float64), codes, usable[..., group], "codes")


def _roundings(quotient):
    """The two integers that an exact quotient may become. They differ only next to a tie."""
    return np.rint([quotient * (1 - 2 * _ULP), quotient * (1 + 2 * _ULP)])


def _assert_either(actual, pair, usable, name):
    """A slice that is not `usable` has zeros."""
    wrong = np.all(actual != np.where(usable, pair, 0), 0)
    assert not wrong.any(), f"{wrong.sum()} wrong {name}, from {np.argwhere(wrong)[0].tolist()} on"
