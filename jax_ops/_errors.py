"""The exceptions of the package."""


class JaxOpsError(Exception):
    """Base of every error raised here.

    `status` is the vendor's status code when the error comes from `jax_ops.ascend`, else None.
    """

    status: int | None = None


class DTypeError(JaxOpsError, TypeError):
    """An operand or a requested result has a dtype that the operator does not take."""


class NarrowingError(DTypeError):
    """A value or a requested result needs JAX's 64-bit mode, which is off."""


class ShapeError(JaxOpsError, ValueError):
    """Shapes, axes or lengths do not fit the operator or each other."""


class ArgumentError(JaxOpsError, ValueError):
    """An option has a bad value, or calls were made in a wrong order."""


class UnsupportedError(JaxOpsError, ValueError):
    """The call is well formed, but this back end, product or transformation cannot serve it."""
