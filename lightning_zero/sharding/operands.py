"""Finding and replacing the tensors among an operator's arguments, which nest one list deep at most."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_zero.sharding.tensor import ShardedTensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def borrowed(values: Iterable[Any]) -> list[Any]:
    return [
        value.borrow() if (kind := type(value)) is ShardedTensor else borrowed(value) if kind is list else value
        for value in values
    ]


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _replaced(replace: Callable[[Any], Any], value: Any) -> Any:
    # A recursive closure would be a reference cycle, and keep gathered tensors until the collector runs.
    if isinstance(value, list | tuple):
        return [_replaced(replace, each) for each in value]
    return replace(value) if isinstance(value, Tensor) else value


def call_with(replace: Callable[[Any], Any], op: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls `op` with each tensor replaced."""
    return op(*_replaced(replace, args), **{name: _replaced(replace, value) for name, value in kwargs.items()})
