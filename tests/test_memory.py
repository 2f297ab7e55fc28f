"""A process's memory over many steps."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import mmap, pathlib, torch

from negaposi_recipe.ops import linear
from negaposi_recipe.utils.device import configure_allocator

configure_allocator()
linear.USE_ONEDNN = torch.backends.mkl.is_available()  # it is oneDNN's caches that grow
weight, pages = torch.ones(768, 768), []
for rows in range(700, 100, -1):
    linear.linear_no_grad(torch.ones(rows, 768), weight)
    pages.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]))
print((pages[-1] - pages[100]) * mmap.PAGESIZE // 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_number_of_shapes_seen():
    fresh = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=fresh)) < 40  # MiB
