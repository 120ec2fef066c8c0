import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.formula.design import Design, levels_from_json, levels_to_json
from mtl_stream.formula.expressions import evaluate, parse_filter, select
from mtl_stream.formula.features import Factors
from mtl_stream.formula.syntax import parse, quote
from mtl_stream.glm.response import ResponseReader
from mtl_stream.streaming.rows import Request, RowReader
from tests.support import lme4, public
from tests.support.summary_checks import as_block, sales

FRAME = sales(600).assign(
    a=lambda rows: np.where(rows.day % 2, "M", "F"),
    b=lambda rows: rows.kind,
    x=lambda rows: rows.price,
    g=lambda rows: rows.store,
    **{"unit price": lambda rows: rows.w, "yield": lambda rows: rows.w, "w.2": lambda rows: rows.w},
)
TABLE = pd.DataFrame(
    {
        "x": [1.0, 2.0, np.nan, 4.0],
        "id": [2**53, 2**53 + 1, 3, 4],
        "code": ["0101", "101", "7", None],
        "state": ["NA", "TX", "a & b", None],
        "day": pd.to_datetime(["2019-12-31", "2020-01-01", "2020-02-01", None]),
        "iso": ["2019-12-31", "2020-01-01 00:00:00", "2020-02-01", None],
    }
)


def columns_of(design, frame):
    return design.matrix(Factors(design.parsed, as_block(frame), design.levels, {})).T


@pytest.mark.parametrize(
    ("right", "z", "x"),
    [
        ("x + (x | g)", "Intercept x", ""),
        ("x + (0 + w | g)", "w", "Intercept x"),
        ("x - 1 + (w - 1 | g)", "w", "x"),
        ("-1 + x + (-1 + w | g)", "w", "x"),
        ("0 + x + (1 | g)", "Intercept", "x"),
        ("a * x + (1 | g)", "Intercept", "a[M] x a[M]:x"),
        ("a:x + w + (1 | g)", "Intercept", "w a[F]:x a[M]:x"),
        ("a * b + (1 | g)", "Intercept", "a[M] b[deal] b[plain] a[M]:b[deal] a[M]:b[plain]"),
        (
            "a / b + (1 | g)",
            "Intercept",
            "a[M] a[F]:b[deal] a[M]:b[deal] a[F]:b[plain] a[M]:b[plain]",
        ),
        ("0 + a + b + (0 + x | g)", "x", "a[F] a[M] b[deal] b[plain]"),
        ("a + x + (0 + a | g)", "a[F] a[M]", "x"),
        ("(x + w + day)^2 - x:w + (1 | g)", "Intercept", "x w day x:day w:day"),
        ("w:x + (x:w | g)", "Intercept x:w", ""),
        ("I(x^2) + I(w**2) + (log(x) | g:a)", "Intercept log(x)", "I(x^2) I(w**2)"),
        (
            "factor(day%/%10+9) + (1 | g)",
            "Intercept",
            "factor(day%/%10+9)[10] factor(day%/%10+9)[11]",
        ),
        ("yield + w.2 + `x` + offset(w) + (1 | g)", "Intercept", "yield w.2 x"),
    ],
)
def test_terms_and_coding(right, z, x):
    design = mtl.summarize(FRAME, f"y ~ {right}").design()
    assert (design.heterogeneous, design.common) == (tuple(z.split()), tuple(x.split()))


@given(
    st.lists(st.sets(st.sampled_from("abxw"), min_size=1), min_size=1, max_size=5), st.booleans()
)
def test_any_coding_has_full_rank_and_spans_every_cell(terms, intercept):
    inside, *outside = (":".join(sorted(term)) for term in terms)
    formula = f"y ~ {' + '.join([str(int(intercept)), *outside])} + (0 + {inside} | g)"
    design = mtl.summarize(FRAME, formula).design()
    ours, full = columns_of(design, FRAME), [np.ones((len(FRAME), 1))] * intercept
    for term in terms:
        cell = FRAME[sorted(term & set("ab"))].assign(_="").sum(axis=1)
        full.append(pd.get_dummies(cell).mul(FRAME[list(term & set("xw"))].prod(axis=1), axis=0))
    rank = np.linalg.matrix_rank
    assert ours.shape[1] == rank(ours) == rank(np.hstack(full)) == rank(np.hstack([ours, *full]))


@pytest.mark.parametrize("model", lme4.REFERENCES, ids=lambda model: model["data"])
def test_reference_formulas_give_lme4s_terms(model):
    if model["data"] != "nclimdiv":
        rows = public.load(model["data"])
        summaries = mtl.summarize(rows, model["formula"], weights=model["weights"])
        assert summaries.n_rows == model["rows"]
        design = summaries.design()
    else:
        design = Design(model["formula"], {})
    names = [re.sub(r"[][]", "", name) for name in design.heterogeneous + design.common]
    assert sorted(names) == sorted(
        name.replace("(Intercept)", "Intercept") for name in model["coef"]
    )
    assert len(design.heterogeneous) == len(model["psi"])


def test_design_agrees_with_moments_and_survives_json():
    summaries = mtl.summarize(
        FRAME, "log(x) ~ a * b + I(day > 3) + (`unit price` | g)", weights="w"
    )
    formula = "log(x) ~ b * a + (0 + `unit price` | g)"
    design = Design(
        formula, levels_from_json(json.loads(json.dumps(levels_to_json(summaries.levels))))
    )
    moments = summaries.moments(design)
    assert moments.heterogeneous == ("unit price",)
    assert moments.cross is summaries.cross
    matrix = np.column_stack([columns_of(design, FRAME), np.log(FRAME.x)])
    totals = np.append(moments.weight @ moments.mean, moments.weight.sum())
    np.testing.assert_allclose(FRAME.w.to_numpy() @ matrix, totals[moments.columns])


def test_the_reader_drops_missing_rows_and_the_design_names_unseen_categories():
    design = mtl.summarize(FRAME, "y ~ b + (x | g)").design()
    new = pd.DataFrame({"b": ["deal", None, "plain"], "x": [1, 2, np.nan], "y": 0, "g": 0})
    reader = RowReader(Request(design.formula), design.levels)
    [rows] = reader.usable([as_block(new)])
    np.testing.assert_array_equal(design.matrix(rows.factors).T, [[1, 1, 1, 0]])
    assert reader.losses().n_rows == 2
    with pytest.raises(mtl.DataError, match=r"b has the category 'dael'.*Did you mean 'deal'"):
        columns_of(design, new.fillna({"b": "dael"}))


def test_successes_and_failures():
    rows = ResponseReader(Request("cbind(day, 30 - day) ~ (1 | g)")).evaluate(as_block(FRAME))
    np.testing.assert_allclose(rows.y, FRAME.day / 30)
    assert (rows.weights == 30).all()
    with pytest.raises(mtl.FormulaError, match="binomial"):
        mtl.summarize(FRAME, "cbind(day, 30 - day) ~ (1 | g)")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "needs a part in brackets"),
        ("y ~ (1 | g) + (x | g)", "The intercept varies by g twice"),
        ("y ~ absorb(g) + (1 | g)", "The intercept varies by g twice"),
        ("y ~ absorb(a, x) + (1 | g)", "Write absorb(week)"),
        ("y ~ (1 | g + a)", "Give crossed factors a bar each"),
        ("y ~ (1 | year(a))", "The unit is a column"),
        ("y ~ x:(1 | g)", "needs a part in brackets"),
        ("y ~ (0 | g)", "no term that differs"),
        ("x + (1 | g)", "has no '~'"),
        ("y ~ x^2 + (1 | g)", "inside I()"),
        ("y ~ y + (1 | g)", "both the response"),
        ("y ~ log(.) + (1 | g)", "stands for terms"),
        ("y ~ unit price + (1 | g)", "`backticks`"),
        ("y ~ x + (1 | g", "at its end"),
        ("y ~ I(ns(x, 2)^2) + (1 | g)", "inside an expression"),
        ("y ~ offset(scale(x)) + (1 | g)", "a filter or an offset"),
        ("y ~ I(scale(mean(x))^2) + (1 | g)", "needs the whole column"),
        ("y ~ poly(x, 0) + (1 | g)", "from 1 to 25"),
        ("y ~ I(x - mean(x)) + (1 | g)", "needs the whole column"),
        ("y ~ lgo(x) + (1 | g)", "Did you mean 'log'"),
        ("y ~ prise + (1 | g)", "Did you mean 'price'"),
        ("y ~ log(a) + (1 | g)", "log(a) needs numbers, but meets '"),
        ("a ~ x + (1 | g)", "a needs numbers"),
        ("y ~ open('f') + (1 | g)", "open() cannot be used"),
        ("y ~ I(x.sum()) + (1 | g)", "x.sum() cannot be used"),
        ("y ~ __import__('os').getcwd() + (1 | g)", "Cannot read"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nests more than"),
        ("y ~ " + "*".join(f"v{j}" for j in range(40)) + " + (1 | g)", "the limit is 500"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(formula, message):
    with pytest.raises(mtl.MtlError, match=re.escape(message)):
        mtl.summarize(FRAME, formula)


def test_a_formula_that_the_summaries_cannot_serve():
    summaries = mtl.summarize(FRAME, "y ~ price + a + (1 | g)", where="a == 'F'")
    for formula, message in [
        ("y ~ prise + (1 | g)", "Did you mean 'price'"),
        ("w ~ price + (1 | g)", "must keep the response"),
    ]:
        with pytest.raises(mtl.MtlError, match=message):
            summaries.design(formula)


@pytest.mark.parametrize(
    ("where", "kept", "undecided"),
    [
        ("x > 1", [1, 3], 1),
        ("x != 1", [1, 3], 1),
        ("not x > 1", [0], 1),
        ("1 < x <= 2", [1], 1),
        ("x > 1 & x < 3 | id == 3", [1, 2], 0),
        ("x > 1 and id == 4", [3], 0),
        ("is.na(x) or !(x < 4)", [2, 3], 0),
        ("id == 9007199254740993", [1], 0),
        ("id %in% c(3, 4)", [2, 3], 0),
        ("x not in (1, -2)", [1, 3], 1),
        ("state in ['NA', \"a & b\"]", [0, 2], 1),
        ("state != 'TX'", [0, 2], 1),
        ("code == '0101'", [0], 1),
        ("code < 100", [2], 1),
        ("day >= '2020-01-01'", [1, 2], 1),
        ("'2020-01-01' >= iso", [0, 1], 1),
        ("year(day) == 2020 and month(iso) in [2]", [2], 1),
    ],
)
def test_filters(where, kept, undecided):
    block, places = select(parse_filter(where), as_block(TABLE.reset_index()))
    assert (block["index"].tolist(), len(places)) == (kept, undecided)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-x^2", [-1, -4, np.nan, -16]),
        ("2^x^2 - 1 - 1", [0, 14, np.nan, 65534]),
        ("x^0", [1, 1, np.nan, 1]),
        ("x %% 2 + x / 2 * 4", [3, 4, np.nan, 8]),
        ("pmax(x, 2) + ifelse(x > 1, 1, 0)", [2, 3, np.nan, 5]),
        ("as.numeric(code)", [101, 101, 7, np.nan]),
    ],
)
def test_arithmetic(expression, expected):
    np.testing.assert_array_equal(evaluate(parse(expression), as_block(TABLE)), expected)


@given(st.text(min_size=1) | st.sampled_from(["in", "TRUE", "a`b", "1x", ".5", "c"]))
def test_any_column_name_can_be_written(name):
    assert parse(f"log({quote(name)})").columns() == [name]
