"""Workspaces and streams, and the phase 2 that aclnn and ATB share."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from jax_ops._errors import ArgumentError
from jax_ops._executor.phases import Prepared
from jax_ops._ops import arguments
from jax_ops.ascend import _tensor
from jax_ops.ascend._status import ACLNN, with_status
from jax_ops.ascend._tensor import Tensor


class Workspace:
    """A budget of `size` bytes that phase 2 checks. XLA allocates the memory itself."""

    size: int

    def __init__(self, size: int) -> None:
        with ACLNN:
            self.size = _tensor.as_size("Workspace", "size", size)

    def __repr__(self) -> str:
        return f"Workspace({self.size})"


class Stream:
    """Work that was launched and can be waited for. JAX orders it by the tensors that it uses."""

    def __init__(self) -> None:
        self._written: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._lock = threading.Lock()

    def synchronize(self) -> None:
        """Wait until every tensor that was written on this stream holds its result."""
        with self._lock, ACLNN:
            while self._written:
                _tensor.wait_for(self._written.pop())


def check_launch(
    subject: str, needed: int, workspace: Any, size: Any, stream: Any, too_small: int
) -> None:
    """Check the arguments that every phase 2 takes. None is no workspace, or the default stream."""
    for name, value, cls in (("workspace", workspace, Workspace), ("stream", stream, Stream)):
        if value is not None and not isinstance(value, cls):
            raise ArgumentError(
                f"{subject}: {name} must be a {cls.__name__} or None, but got "
                f"{type(value).__name__}."
            )
    size = arguments.as_integer(subject, "workspace_size", size)
    held = 0 if workspace is None else workspace.size
    if not needed <= size <= held:
        message = (
            f"{subject}: workspace_size is {size}, but must be at least the {needed} bytes that "
            f"the call needs and at most the {held} bytes of the workspace."
        )
        raise with_status(ArgumentError(message), too_small)


def launch(
    prepared: Prepared, inputs: Sequence[Any], outs: Sequence[Tensor], stream: Stream | None
) -> None:
    """Start a call that has passed its checks."""
    results = prepared.run(inputs, list(map(_tensor.buffer, outs)))
    for out, result in zip(outs, results, strict=True):
        _tensor.write(out, result)
    if stream is not None:
        with stream._lock:
            stream._written.update(outs)
