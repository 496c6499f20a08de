"""A byte counter for builds, saves and loads. It appears only once one has taken a few seconds."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

DELAY_SECONDS = 3.0
enabled = False
_bars: list[tqdm] = []


@contextmanager
def showing(doing: str) -> Iterator[None]:
    if not enabled or _bars:
        yield
        return
    with tqdm(desc=f"{doing}, rank 0's share", unit="B", unit_scale=True, leave=False, delay=DELAY_SECONDS) as bar:
        _bars.append(bar)
        try:
            yield
        finally:
            _bars.clear()


def advance(size: int) -> None:
    for bar in _bars:
        bar.update(size)
