import contextlib

import pytest

import jax_ops as ops


@pytest.fixture
def refused():
    """`with refused(status, message):` expects an error that carries the vendor's number."""

    @contextlib.contextmanager
    def expect(status, message=None):
        with pytest.raises(ops.JaxOpsError, match=message) as caught:
            yield
        assert caught.value.status == status, caught.value

    return expect
