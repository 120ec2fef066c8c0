"""Ids and levels that differ only in Unicode form or surrounding spaces are one."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli.unit_files import read_mapping
from mtl_stream.sources.opening import open_source
from tests.support.fitted import draw
from tests.support.summary_checks import Blocks, assert_same

FORMULA = "y ~ kind * x + (1 + z | unit)"
CLEAN = draw(12, 30, ids=[f"Z\u00fcrich {number}" for number in range(12)])
CLEAN["kind"] = np.array(["caf\u00e9", "tea", "\u00e0 emporter"])[CLEAN.index % 3]
CLEAN["sign"] = np.where(CLEAN.x + CLEAN.y % 1 > 0.5, "yes", "no")
SPELLINGS = ["{}", " {}", "{}\u00a0", "\u200b{}\t", "{}\u3000"]


def mistyped(seed=0):
    rng = np.random.default_rng(seed)

    def retype(text):
        text = text.replace(" ", rng.choice([" ", "\u00a0", "\u202f"]))
        return rng.choice(SPELLINGS).format(unicodedata.normalize(rng.choice(["NFC", "NFD"]), text))

    return CLEAN.assign(**{name: CLEAN[name].map(retype) for name in ("unit", "kind", "sign")})


@pytest.mark.parametrize("where", [None, "kind != 'caf\u00e9'", "kind in ['tea', 'cafe\u0301']"])
def test_summaries_are_those_of_the_clean_rows(where):
    expected = mtl.summarize(CLEAN, FORMULA, where=where)
    for data in (mistyped(), Blocks(mistyped(), 50)):
        assert_same(mtl.summarize(data, FORMULA, where=where), expected)


def test_a_fit_knows_its_units_and_levels_in_any_spelling():
    fit = mtl.fit(CLEAN, FORMULA)
    pd.testing.assert_series_equal(fit.predict(mistyped()), fit.predict(CLEAN))
    padded = CLEAN.assign(unit=CLEAN.unit + " ", kind=CLEAN.kind + " ")
    pd.testing.assert_series_equal(fit.score(padded), fit.score(CLEAN))


def test_a_binary_response_too():
    options = {"formula": "sign ~ kind + x + (1 | unit)", "family": "binomial", "n_subgroups": 1}
    pd.testing.assert_series_equal(
        mtl.fit(mistyped(), **options).beta, mtl.fit(CLEAN, **options).beta
    )


def test_an_id_with_one_spelling_keeps_it():
    padded = CLEAN.assign(unit=CLEAN.unit + "  ")
    assert padded.unit.map(mtl.fit(padded, FORMULA).labels).notna().all()


def test_those_that_differ_in_case_get_a_finding():
    rows = CLEAN.assign(
        kind=CLEAN.kind.where(CLEAN.index > 90, CLEAN.kind.str.replace("t", "T", 1))
    )
    rows["unit"] = rows.unit.replace({"Z\u00fcrich 1": "Z\u00dcRICH 2"})
    text = " ".join(mtl.fit(rows, FORMULA).summary().split())
    assert "unit holds both 'Z\u00dcRICH 2' and 'Z\u00fcrich 2'" in text
    assert "kind holds both 'Tea' and 'tea'" in text
    assert "holds both" not in mtl.fit(CLEAN, FORMULA).summary()


def test_the_names_of_known_subgroups_too():
    names = ["caf\u00e9", "cafe\u0301", "tea", "tea\u00a0"] * 3
    table = pd.DataFrame({"unit": CLEAN.unit.unique(), "subgroup": names})
    for labels in (
        table.set_index("unit").subgroup,
        read_mapping(open_source(table), "", ["unit"]),
    ):
        assert mtl.fit(CLEAN, FORMULA, labels=labels).n_subgroups == 2
