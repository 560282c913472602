import pytest

from dsource.cli.guard.protection import guarding


@pytest.fixture
def guard():
    """For tests that load the user's code without running a command."""
    with guarding() as guard:
        guard.only_looks = False
        yield guard
