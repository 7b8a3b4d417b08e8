"""The random programs at sizes that vary, against the interpreter. `make fuzz` tries new ones."""

import pytest
from exported import needs_cc
from programs import random_program
from stresses import poisoned_memory
from varying_programs import check_varying, check_varying_export, with_varying_sizes


def programs(seeds, large=False):
    return filter(None, (with_varying_sizes(random_program(seed, large), seed) for seed in seeds))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "seeds", "large"),
    [
        ("numpy", range(6), False),
        ("native", range(6, 12), False),
        slow("numpy", range(100, 160), False),
        slow("native", range(200, 300), False),
        slow("native", range(300, 312), True),
    ],
)
def test_calls(backend, seeds, large):
    with poisoned_memory(0xFF):
        padded = [check_varying(varying, backend) for varying in programs(seeds, large)]
    assert sum(padded) > len(seeds)


@needs_cc
@pytest.mark.parametrize("seeds", [range(12, 14), slow(range(400, 440))])
def test_libraries(seeds, tmp_path_factory):
    taken = [check_varying_export(varying, tmp_path_factory.mktemp("library")) for varying in programs(seeds)]
    assert sum(taken) > len(seeds)
