import cloudpickle
import pytest


@pytest.fixture(scope="module", autouse=True)
def helpers_travel_with_their_test(request):
    """The ranks cannot import a test module by the name that pytest gave it."""
    cloudpickle.register_pickle_by_value(request.module)
