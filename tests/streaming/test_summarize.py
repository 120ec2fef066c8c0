import threading

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.streaming import plan, sums
from tests.support.memory import leave_free
from tests.support.summary_checks import (
    FORMULA,
    Blocks,
    assert_matches_rows,
    assert_same,
    sales,
    write_zarr,
)


@settings(max_examples=60)
@example(
    seed=0,
    n_columns=9,
    n_units=7,
    order="sorted",
    ids="dense",
    weighted=False,
    missing=0.002,
    block=1500,
    types=["f8"],
)
@given(
    seed=st.integers(0, 2**32 - 1),
    n_columns=st.sampled_from([1, 2, 3, 4, 5, 8, 9, 14, 33]),
    n_units=st.sampled_from([1, 7, 150, 2500]),
    order=st.sampled_from(["sorted", "interleaved", "bursts"]),
    ids=st.sampled_from(["dense", "sparse", "unsigned", "text", "float", "date", "two"]),
    weighted=st.booleans(),
    missing=st.sampled_from([0, 0.01, 0.2]),
    block=st.sampled_from([97, 1500, 10**6]),
    types=st.sampled_from([["f8"], ["f8", "f4", "i8", "i4", "i2", "?"]]),
)
def test_every_kernel_path_matches_numpy(
    seed, n_columns, n_units, order, ids, weighted, missing, block, types
):
    rng, n = np.random.default_rng(seed), 4000
    unit = rng.integers(n_units, size=n)
    if order != "interleaved":
        unit = np.sort(unit) if order == "sorted" else np.repeat(unit, rng.integers(1, 30, n))[:n]
    names = [f"v{j}" for j in range(n_columns)]
    frame = pd.DataFrame({name: rng.normal(3, 2, n) for name in [*names, "w"]}).abs()
    for name in names:
        frame[name] = frame[name].astype(rng.choice(types))
    frame["g"] = {
        "sparse": rng.integers(-(2**63), 2**63 - 1, n_units)[unit],
        "unsigned": np.uint64(2**64 - 1) - unit.astype(np.uint64),
        "text": np.char.mod("%04d", unit),
        "float": unit / 4,
        "date": unit.astype("M8[D]").astype("M8[s]"),
    }.get(ids, unit)
    frame["h"] = (unit % 3).astype(str)
    frame.loc[rng.random(n) < missing, "w"] = 0
    for name in frame:
        if frame[name].dtype.kind in "fOM":
            frame[name] = frame[name].mask(rng.random(n) < missing / n_columns**0.5)
    units = ["g", "h"] if ids == "two" else ["g"]
    formula = f"{names[-1]} ~ {' + '.join(['1', *names[:-1]])} + (1 | {':'.join(units)})"
    summaries = mtl.summarize(Blocks(frame, block), formula, weights="w" if weighted else None)
    assert_matches_rows(summaries, frame, names, units, "w" if weighted else None)


@given(seed=st.integers(0, 1000), block=st.integers(50, 3000), threads=st.integers(1, 9))
def test_order_chunking_and_threads_change_nothing(seed, block, threads):
    frame = sales()
    shuffled = Blocks(frame.sample(frac=1, random_state=seed), block)
    found = mtl.summarize(shuffled, FORMULA, weights="w", threads=threads)
    assert_same(found, mtl.summarize(frame, FORMULA, weights="w"))


@pytest.mark.parametrize("order", ["store", "day"])
def test_a_large_offset_costs_no_accuracy(order):
    frame = sales().sort_values(order).round(4)
    formula = "y ~ day + (price | store)"
    plain = mtl.summarize(frame, formula)
    moved = mtl.summarize(Blocks(frame.eval("y = y + 1e8\nprice = price + 1e8"), 200), formula)
    np.testing.assert_allclose(moved.cross, plain.cross, atol=1e-8 * plain.cross.max())
    np.testing.assert_allclose(moved.cross[:, [0, 2, 5]], plain.cross[:, [0, 2, 5]], rtol=1e-6)


@pytest.mark.parametrize("order", ["store", "day"])
def test_a_column_constant_in_a_unit_has_exactly_zero_cross_products(order):
    frame = sales().sort_values(order).assign(size=lambda rows: 0.1 + rows.store / 3)
    summaries = mtl.summarize(Blocks(frame, 333), "y ~ size + (1 | store)", weights="w")
    assert not summaries.cross[:, :2].any()
    assert (summaries.mean[:, 0] == 0.1 + summaries.units / 3).all()


def test_a_level_that_first_appears_in_the_last_block():
    frame = sales().sort_values("kind", ascending=False)
    summaries = mtl.summarize(Blocks(frame, 100), "y ~ kind + (1 | store)", threads=1)
    dummies = pd.get_dummies(frame.kind)
    assert_matches_rows(summaries, frame.join(dummies), [*dummies, "y"], ["store"])


def test_dropped_rows_bring_no_level_and_no_unit():
    frame = sales()
    extra = frame.head(2).assign(kind="aaa", store=999, y=[np.nan, 1], w=[1, 0])
    summaries = mtl.summarize(Blocks(pd.concat([frame, extra]), 700), FORMULA, weights="w")
    assert summaries.n_dropped == 2
    assert_same(summaries, mtl.summarize(frame, FORMULA, weights="w"))


def test_ids_that_change_type_between_blocks():
    frame = sales()
    pieces = [frame[:1000].astype({"store": "f8"}), frame[1000:].astype({"store": "u2"})]
    assert_same(mtl.summarize(Blocks(*pieces), FORMULA, threads=1), mtl.summarize(frame, FORMULA))
    text = frame.astype({"store": str})
    assert_same(
        mtl.summarize(Blocks(frame[:1000], text[1000:]), FORMULA), mtl.summarize(text, FORMULA)
    )
    with pytest.raises(mtl.DataError, match=r"'store' have different types"):
        mtl.summarize(Blocks(frame, text.assign(store="0" + text.store)), FORMULA)
    with pytest.raises(mtl.DataError, match="price holds numbers in one part"):
        mtl.summarize(Blocks(frame, frame.assign(price="n/a")), "y ~ price + (1 | store)")


def test_offset_is_subtracted():
    frame = sales()
    summaries = mtl.summarize(frame, "y ~ offset(log(price)) + (1 | store)")
    assert_matches_rows(
        summaries, frame.assign(net=frame.y - np.log(frame.price)), ["net"], ["store"]
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": np.inf}, {}, "'y' has an infinite"),
        ({"price": 0.0}, {}, r"'log\(price\)' has an infinite"),
        ({"price": -1.0}, {}, r"'log\(price\)' has an infinite or undefined"),
        ({"y": 1e200}, {}, "'y' has values too large"),
        ({"w": -1.0}, {"weights": "w"}, "'w' include a negative"),
        ({"w": np.inf}, {"weights": "w"}, "'w' include a negative or infinite"),
        ({}, {"weights": "ww"}, "no column 'ww'. Did you mean 'w'"),
        ({}, {"where": "prise > 0"}, "Did you mean 'price'"),
        ({}, {"where": "price < 0"}, "none passes the filter"),
        ({}, {"where": "price"}, "not true or false"),
        ({}, {"threads": 0}, "from 1 up"),
        ({}, {"scheduler": "quick"}, "'quick' is unknown"),
    ],
)
def test_bad_input_is_named(change, options, message):
    frame = sales()
    for name, value in change.items():
        frame.loc[1234, name] = value
    with pytest.raises(mtl.MtlError, match=message):
        mtl.summarize(frame, FORMULA, **options)


def test_no_rows():
    with pytest.raises(mtl.DataError, match="no rows"):
        mtl.summarize(sales().head(0), FORMULA)
    with pytest.raises(mtl.DataError, match="all 3,000 have a missing value"):
        mtl.summarize(sales().assign(y=np.nan), FORMULA)


def test_limits_refuse_at_the_first_block(monkeypatch):
    frame = sales(60_000)
    for formula, message in [
        ("y ~ (factor(price) | store)", "levels, and the limit is 200"),
        ("y ~ (factor(store):factor(day) | store)", "columns, and the limit is 500"),
        ("y ~ day + (1 | price)", "a measurement and not an id"),
    ]:
        source = Blocks(frame, frame, frame)
        with pytest.raises(mtl.LimitError, match=message):
            mtl.summarize(source, formula, threads=1)
        assert source.reads == 1
    leave_free(monkeypatch, 1000)
    with pytest.raises(mtl.LimitError, match="store has 30 or more units"):
        mtl.summarize(frame, FORMULA)


def test_fewer_threads_are_used_when_memory_is_short(monkeypatch):
    expected = mtl.summarize(sales(), FORMULA)
    leave_free(monkeypatch, 40_000)
    assert_same(mtl.summarize(Blocks(sales(), 100), FORMULA, threads=8), expected)


def test_one_pass_and_a_small_graph():
    source, graphs = Blocks(sales(), 10), []

    def counting(graph, keys, **options):
        graphs.append(len(graph.__dask_graph__()))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=counting):
        mtl.summarize(source, FORMULA, threads=2)
    assert source.reads == 300
    assert len(graphs) == 1
    assert graphs[0] < 20
    assert plan.Plan(dask.get, 8).n_parts(100_000 * 2**17) <= 32


def test_a_store_with_progress_and_no_side_effects(tmp_path, capfd):
    path, calls, found = write_zarr(sales(), tmp_path), [], []
    settings_before = repr(dask.config.config)

    def work():
        found.append(mtl.summarize(path, FORMULA))

    callers = [threading.Thread(target=work) for _ in range(4)]
    for caller in callers:
        caller.start()
    expected = mtl.summarize(sales(), FORMULA, progress=lambda *call: calls.append(call))
    for caller in callers:
        caller.join()
    assert len(found) == 4
    for summaries in found:
        assert_same(summaries, expected)
    assert (calls[0], calls[-1]) == ((0, 3000), (3000, 3000))
    assert repr(dask.config.config) == settings_before
    assert capfd.readouterr() == ("", "")


def test_records_survive_being_moved_in_pieces(monkeypatch):
    monkeypatch.setattr(sums, "_PIECE", 50)
    frame = sales().assign(store=np.arange(3000) // 7)
    summaries = mtl.summarize(Blocks(frame, 40), "y ~ price + (1 | store)", weights="w", threads=1)
    assert_matches_rows(summaries, frame, ["price", "y"], ["store"], "w")
