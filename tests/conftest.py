from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

# Seeded, and without a deadline: the first call of a kernel compiles it.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that is kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def climate(public_data):
    table = pd.read_csv(
        public_data / "nclimdiv" / "nclimdiv_1895_2022.csv.gz", dtype={"division": str}
    )
    seasons = {"summer": [6, 7, 8], "fall": [9, 10, 11], "winter": [12, 1, 2]}
    return table.assign(
        **{name: 1.0 * table.month.isin(months) for name, months in seasons.items()}
    )


@pytest.fixture
def lme4_rows(public_data, request):
    """Return a function from a reference model's `file` to its data."""

    def rows(file):
        if file.endswith(".csv"):
            return public_data / "grouped" / file
        return request.getfixturevalue("climate").query("year <= 2016")

    return rows
