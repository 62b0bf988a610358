"""Real processes under load. The suite runs short forms; `--full-size -s` the long ones, with figures."""

import pytest


@pytest.fixture
def size(request):
    """`size(short, full)` is the one of the two that this run uses."""
    return lambda short, full: full if request.config.getoption("full_size") else short


@pytest.fixture
def seed(request):
    return request.config.getoption("seed")
