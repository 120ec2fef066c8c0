"""An install that cannot keep compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mtl_stream

SCRIPT = """
import numpy as np
from mtl_stream.columns import numbering

print(numbering.__file__, numbering._probe.stats.cache_path)
print(numbering.Numbering(np.dtype(int)).assign(np.array([7, 3, 7])))
"""


def test_kernels_run_where_neither_the_package_nor_the_home_is_writable(tmp_path):
    package, home = tmp_path / "mtl_stream", tmp_path / "home"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(mtl_stream.__file__).parent, package, ignore=ignore)
    # Permissions do not bind root, but nobody can make a folder where a file is.
    for marker in list(package.rglob("__init__.py")):
        (marker.parent / "__pycache__").touch()
    home.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | homes,
        capture_output=True,
        text=True,
        check=False,
    )
    module = package / "columns" / "numbering.py"
    assert (done.stdout, done.stderr) == (f"{module} None\n[0 1 0]\n", "")
