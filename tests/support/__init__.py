"""Data and checks that several tests share. The studies in `scripts/` draw their data here too."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
