"""Write a store of each kind in today's format, for the test that they always load.

Run it once when the format version rises. It never replaces an earlier version's stores.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import mtl_stream as mtl
from mtl_stream.io.atomic import FORMAT_VERSION

FORMULA = "y ~ x + kind + (1 + z | site:year)"
FURTHER = "y ~ x + absorb(kind) + (1 + z | site:year) + (1 + x | site)"
DRIFTING = "level ~ x + (1 + z | site:year)"


def rows() -> pd.DataFrame:
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(16), 20)
    x, z, noise = rng.normal(size=(3, len(unit)))
    y = x + np.where(unit % 2, 2.0, -2.0) * z + rng.normal(0, 0.3, 16)[unit] + noise
    return pd.DataFrame(
        {
            "site": [f"0{number // 2}" for number in unit],
            "year": 2020 + unit % 2,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.tile(np.arange(20), 16), "D"),
            "kind": rng.choice(["a", "b", "c"], len(unit)),
            "w": rng.uniform(0.5, 2, len(unit)),
            "x": x,
            "z": z,
            "y": y,
            "sign": np.where(y + rng.logistic(size=len(y)) > 0, "up", "down"),
            "level": y + (rng.normal(size=(16, 20)) + rng.normal(size=20)).cumsum(axis=1).ravel(),
        }
    )


def main() -> None:
    archive = Path(__file__).parents[1] / "tests" / "fixtures" / f"format-{FORMAT_VERSION}.zip"
    if archive.exists():
        raise SystemExit(f"{archive} exists.")
    data = rows()
    with tempfile.TemporaryDirectory() as name:
        folder, summaries = Path(name), mtl.summarize(data, FORMULA, weights="w")
        mtl.convert(data, folder / "rows.zarr")
        summaries.save(folder / "summaries.zarr")
        binomial = mtl.fit(data, FORMULA.replace("y ~", "sign ~"), family="binomial")
        (cells := mtl.summarize(data, FURTHER, clustered="site")).save(folder / "cells.zarr")
        fits = {"gaussian": mtl.fuse(summaries), "binomial": binomial, "further": mtl.fuse(cells)}
        (timed := mtl.summarize(data, DRIFTING, time="day")).save(folder / "timed.zarr")
        fits["drifting"] = mtl.fuse(timed)
        known = data.groupby(["site", "year"])[["w", "y"]].mean()
        fits["described"] = mtl.fuse(summaries, unit_features=known)
        fits["described"].feature_table().to_csv(folder / "features.csv", index=False)
        for label, fit in fits.items():
            fit.save(folder / f"{label}.zarr")
            fit.coef_table().to_csv(folder / f"{label}-coefficients.csv", index=False)
            fit.predict(data, interval=0.9).to_csv(folder / f"{label}-predictions.csv", index=False)
        shutil.make_archive(str(archive.with_suffix("")), "zip", folder)


if __name__ == "__main__":
    main()
