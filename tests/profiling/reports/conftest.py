from pathlib import Path

import pytest

from dsource.profiling import load_report


@pytest.fixture(scope="session")
def samples():
    """Files of schema 1, with made-up figures. They must open in every later release, so never regenerate them."""
    return Path(__file__).parent / "samples"


@pytest.fixture(params=["profile", "tune", "check", "compare"])
def report(request, samples):
    return load_report(samples / f"{request.param}.json")


@pytest.fixture(scope="session")
def profile(samples):
    return load_report(samples / "profile.json")
