import sys
from pathlib import Path

import cloudpickle
import pytest

sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="module", autouse=True)
def helpers_travel_with_their_test(request):
    """The ranks cannot import these modules."""
    cloudpickle.register_pickle_by_value(request.module)
    cloudpickle.register_pickle_by_value(sys.modules["foreign_model"])


@pytest.fixture(autouse=True)
def without_deepspeed(monkeypatch):
    for name in ["deepspeed", *(name for name in sys.modules if name.startswith("deepspeed."))]:
        monkeypatch.setitem(sys.modules, name, None)
