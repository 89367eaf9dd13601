"""Kernels check no bounds, so their tests run once more with Numba's checks on."""

import os
import subprocess
import sys

from support import PROJECT

KERNEL_TESTS = [
    "tests/data",
    "tests/features",
    "tests/serving/test_deltas.py::test_a_base_and_its_deltas_are_a_full_export",
    "tests/tables",
    "tests/models/test_layers.py",
    "tests/models/test_linear.py",
]
OVERRUN = """
import numpy as np
from slotrec.tables.index import gather
gather(np.zeros((1, 8), "f"), np.array([1], "i"), 4, np.zeros((1, 16), "f"))
"""


def test_no_kernel_reads_or_writes_out_of_bounds(tmp_path):
    def python(*arguments):
        checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, *arguments], cwd=PROJECT, env=checked, capture_output=True, text=True)

    assert "IndexError" in python("-c", OVERRUN).stderr
    done = python("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", *KERNEL_TESTS)
    assert done.returncode == 0, done.stdout
