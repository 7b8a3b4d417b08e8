import importlib.util
import itertools
import os
import signal
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["MINORMAJOR_VERIFY"] = "1"  # run the verifier after every pass
os.environ["MINORMAJOR_CACHE"] = "off"  # the cache's own tests give it a folder
os.environ.setdefault("JAX_PLATFORMS", "cpu")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with Ctrl-C ignored

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run only every Nth case of each test, from its first")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    counters = defaultdict(itertools.count)
    items[:] = [x for x in items if next(counters[x.path, x.originalname]) % config.getoption("every") == 0]


# Vectors of 16, 32 and 64 bytes. `make test-widths` sets one for a whole run, and then no test picks another.
WIDTHS = [os.environ["MINORMAJOR_CPU"]] if "MINORMAJOR_CPU" in os.environ else ["sse4", "avx2", "avx512"]


@pytest.fixture(params=WIDTHS)
def each_width(request, monkeypatch):
    """Runs the test at each vector width."""
    monkeypatch.setenv("MINORMAJOR_CPU", request.param)


@pytest.fixture
def some_width(request, monkeypatch):
    """Runs the test at one vector width, which its name picks."""
    monkeypatch.setenv("MINORMAJOR_CPU", WIDTHS[zlib.crc32(request.node.name.encode()) % len(WIDTHS)])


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
