"""The errors that saving and loading raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. The message names the path and the cause."""


class CheckpointNotFound(CheckpointError, FileNotFoundError):
    """Also a `FileNotFoundError`, which is what Lightning raises for a missing checkpoint."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Blames `path` for whatever a parser raises: damaged input can make it raise nearly anything."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        # `contextmanager` would unwrap a RuntimeError whose cause is a StopIteration.
        cause = None if isinstance(error, StopIteration) else error
        raise CheckpointError(f"{path} is damaged or is not a checkpoint ({describe(error)}).") from cause
