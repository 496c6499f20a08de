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


def call_with(replace: Callable[[Any], Any], op: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls `op` with each tensor replaced."""

    def visit(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [visit(each) for each in value]
        return replace(value) if isinstance(value, Tensor) else value

    return op(*visit(args), **{name: visit(value) for name, value in kwargs.items()})
