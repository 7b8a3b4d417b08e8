"""The allocator."""

import subprocess
import sys

# Modules that are still held at exit have their names set to None, the last imported first.
OUTLIVES_ITS_MODULE = """
import os, sys
from minormajor.ir.values import memory
sys.held = os, memory, memory.ALLOCATOR
os.array = memory.ALLOCATOR.allocate(1 << 16)
"""


def test_an_array_may_outlive_the_allocators_module():
    done = subprocess.run([sys.executable, "-c", OUTLIVES_ITS_MODULE], capture_output=True, text=True, check=True)
    assert done.stderr == ""
