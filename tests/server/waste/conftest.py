import pytest


class Clock:
    """One time for the proxy and the provider, which a test moves on."""

    seconds = 1_790_000_000.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock(provider):
    provider.clock, provider.cache_seconds = Clock(), 300
    return provider.clock
