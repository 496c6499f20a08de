import cloudpickle
import pytest

from lightning_zero.cli import main


@pytest.fixture(scope="module", autouse=True)
def helpers_travel_with_their_test(request):
    """The ranks cannot import a test module by the name that pytest gave it."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture
def command(capsys):
    """Runs the command, checks its exit code, and returns all that it printed."""

    def run(*arguments, code=0):
        try:
            result = main([str(each) for each in arguments])
        except SystemExit as exit:
            result = exit.code
        printed = "".join(capsys.readouterr())
        assert result == code, printed
        return printed

    return run
