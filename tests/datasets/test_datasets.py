"""The paper's generator, and NOAA's files."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.datasets import read_nclimdiv, simulate
from tests.support.source_rows import assert_same, read


def test_rows_follow_the_papers_model():
    truth = simulate(n_units=400, rows_per_unit=400, n_subgroups=3, sigma2=2, seed=3)
    frame = truth.data
    assert list(frame) == ["unit", "y", "x1", "x2", "x3", "x4", "x5", "z1", "z2", "z3"]
    assert frame.iloc[:, 2:].cov().to_numpy() == pytest.approx(0.3 + 0.7 * np.eye(8), abs=0.02)
    own = (frame[truth.theta.columns] * truth.theta.loc[frame["unit"]].to_numpy()).sum(axis=1)
    noise = frame["y"] - frame[truth.beta.index] @ truth.beta - own
    assert noise.var() == pytest.approx(2, abs=0.03)
    effects = truth.theta - truth.alpha.loc[truth.labels].to_numpy()
    assert effects.cov().to_numpy() == pytest.approx(0.3 * np.eye(3), abs=0.07)
    low, mid, high = 1 - 3**1.4 / 2, 1, 1 + 3**1.4 / 2
    expected = [[low, high, mid], [mid, low, high], [high, mid, low]]
    assert truth.alpha.sort_values("z1").to_numpy() == pytest.approx(np.array(expected))
    assert truth.labels.value_counts().sort_index().is_monotonic_decreasing


def test_a_store_holds_the_same_draw_as_a_frame(tmp_path):
    options = {"n_units": 3, "rows_per_unit": 50_000, "p": 0, "q": 1, "interleaved": True}
    frame = simulate(**options).data
    assert frame["unit"][:4].tolist() == [0, 1, 2, 0]
    pd.testing.assert_frame_equal(read(simulate(tmp_path / "a", **options).data), frame)
    assert not simulate(seed=1, **options).data.equals(frame)


@pytest.mark.parametrize("options", [{"n_units": 2}, {"q": 0}, {"psi": -1}, {"psi": np.eye(2)}])
def test_impossible_settings_are_refused(options):
    with pytest.raises(mtl.ModelError, match=next(iter(options))):
        simulate(**options)


@pytest.fixture
def noaa(tmp_path):
    """Files written to NOAA's specification, whose latest year ends in March."""
    elements = [("pcpn", 1, -9.99), ("tmpc", 2, -99.9)]
    elements += [("pdsi", 5, -99.99), ("phdi", 6, -99.99), ("zndx", 7, -99.99)]
    for name, code, missing in elements:
        lines = [
            f"{division}{code:02}{year}"
            + "".join(
                f"{missing if year == 2017 and month > 3 else code + month / 100:7.2f}"
                for month in range(1, 13)
            )
            for division in ("0101", "4810", "5001")
            for year in (2016, 2017)
        ]
        (tmp_path / f"climdiv-{name}dv-v1.0.0-20170404").write_text("   \r\n".join(lines))
        (tmp_path / f"climdiv-{name}dv-v1.0.0-20160404").write_text("an older download")
    return tmp_path


def test_noaa_files_give_the_table(noaa):
    frame = read_nclimdiv(noaa)
    assert frame["division"].tolist() == ["0101"] * 15 + ["4810"] * 15
    assert frame.iloc[6].tolist() == ["0101", 2016, 7, 2.07, 1.07, 5.07, 6.07, 7.07, 1, 0, 0]
    assert frame[:12][["summer", "fall", "winter"]].sum().tolist() == [3, 3, 3]
    frame.astype({"division": int}).to_csv(noaa / "table.csv", index=False)
    assert_same(read_nclimdiv(noaa / "table.csv"), frame)


def test_damaged_noaa_files_are_named(noaa):
    file = noaa / "climdiv-zndxdv-v1.0.0-20170404"
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(mtl.DataError, match=r"Line 6 of .*zndxdv"):
        read_nclimdiv(noaa)
    for file in noaa.glob("*zndx*"):
        file.unlink()
    with pytest.raises(mtl.DataError, match="no file climdiv-zndxdv"):
        read_nclimdiv(noaa)
