import importlib.util
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["MINORMAJOR_VERIFY"] = "1"  # run the verifier after every pass
os.environ.setdefault("JAX_PLATFORMS", "cpu")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with Ctrl-C ignored

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of public test files."""
    if not (SHARED / "corpus").is_dir():
        pytest.skip("the public test files are absent: they belong in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def shared_script(shared):
    """Imports one of the scripts beside the public test files, by name."""

    def load(name):
        spec = importlib.util.spec_from_file_location(name, shared / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load
