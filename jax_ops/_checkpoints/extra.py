"""What loading and saving share: the extra `checkpoints`, and a progress bar."""

from typing import Any

from tqdm.auto import tqdm

from jax_ops._errors import UnsupportedError

_SECONDS_WITHOUT_PROGRESS = 2


def require(operator: str) -> None:
    try:
        import safetensors  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"{operator}: {error}. Run `pip install 'jax_ops[checkpoints]'`."
        ) from None


def progress(operator: str, nbytes: int) -> Any:
    """A bar that shows only if the work takes long."""
    delay = _SECONDS_WITHOUT_PROGRESS
    return tqdm(desc=operator, total=nbytes, unit="B", unit_scale=True, delay=delay)
