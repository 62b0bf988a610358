import os

import pytest
import structlog
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.postgres",
    "tests.support.ledger",
    "tests.support.proxy",
    "tests.support.recordings",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
_VOCABULARY_FOLDER = os.environ.get("TIKTOKEN_CACHE_DIR")


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="give tests/stress its long forms")
    parser.addoption("--seed", type=int, default=0, help="the seed of tests/stress")


@pytest.fixture(autouse=True, scope="session")
def _own_config_folder(tmp_path_factory):
    """No test reads the user's settings file, and neither does a fixture that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    """No test sees the user's settings, keys or data folder, and none downloads anything."""
    for name in list(os.environ):
        if name.upper().startswith(
            ("PLEAT_", "OPENAI_", "ANTHROPIC_", "TIKTOKEN_", "GEMINI_", "GOOGLE_", "AWS_", "OTEL_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PLEAT_DOWNLOAD_VOCABULARY", "false")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "xdg"))
    yield
    structlog.reset_defaults()


@pytest.fixture
def vocabulary(monkeypatch):
    """Count with tiktoken's real vocabulary, where TIKTOKEN_CACHE_DIR has a copy."""
    if not _VOCABULARY_FOLDER:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "TIKTOKEN_CACHE_DIR names no copy of o200k_base"
        )
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", _VOCABULARY_FOLDER)
