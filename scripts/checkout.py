"""Importing this lets a script import `tests.support`, however the package was installed."""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))
