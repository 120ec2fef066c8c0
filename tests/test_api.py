"""The entry points of the package."""

import doctest
import inspect
import pkgutil
from dataclasses import fields
from importlib import import_module

import pytest

import mtl_stream as mtl
from mtl_stream.fitting.options import FitOptions
from mtl_stream.streaming.passes import Reading
from tests.support.dense import FORMULA, make_case
from tests.support.summary_checks import Blocks

DATA = make_case(0, [8] * 12).data


def test_rows_given_to_fuse_are_sent_to_fit():
    with pytest.raises(mtl.MtlError, match="For rows call fit"):
        mtl.fuse(DATA)


MODULES = [each.name for each in pkgutil.walk_packages(mtl.__path__, "mtl_stream.")]
METHODS = [f for name, f in vars(mtl.Fit).items() if inspect.isfunction(f) and name[0] != "_"]
FUNCTIONS = [each for name in mtl.__all__ if inspect.isfunction(each := getattr(mtl, name))]


@pytest.fixture(scope="module")
def example_names():
    [setup] = doctest.DocTestFinder(recurse=False).find(mtl, globs={})
    assert not doctest.DocTestRunner().run(setup, clear_globs=False).failed
    return setup.globs


@pytest.mark.parametrize(
    "name", [name for name in MODULES if ">>>" in inspect.getsource(import_module(name))]
)
def test_the_examples_in_docstrings_run(name, example_names, tmp_path_factory, monkeypatch):
    module = import_module(name)
    for test in doctest.DocTestFinder().find(module, globs=vars(module) | example_names):
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.parametrize("function", FUNCTIONS + METHODS, ids=lambda function: function.__name__)
def test_help_shows_the_real_keywords_and_an_example(function):
    assert ">>>" in function.__doc__
    parameters = inspect.signature(function).parameters
    assert all(each.kind != each.VAR_KEYWORD for each in parameters.values())
    for field in (*fields(Reading), *fields(FitOptions)):
        if field.name in parameters and function is not mtl.Fit.predict:
            assert parameters[field.name].default == field.default


def test_fit_takes_every_option_of_its_two_steps():
    fit, summarize, fuse = (
        set(inspect.signature(f).parameters) for f in (mtl.fit, mtl.summarize, mtl.fuse)
    )
    assert fit == (summarize | fuse | {"family", "search_progress"}) - {"summaries"}


@pytest.mark.parametrize(
    "options",
    [
        {"labels": {0: 1}, "n_subgroups": 3},
        {"labels": [0, 1]},
        {"labels": {0: "a", 1: "b"}, "max_subgroups": 1},
        {"n_subgroups": 3, "max_subgroups": 2},
        {"n_subgroups": 101},
        {"psi": [[1, 2], [2, 1]]},
        {"psi": "wide"},
        {"sigma2": -1},
        {"lam": "small"},
        {"holdout": DATA},
        {"holdout": mtl.summarize(DATA, FORMULA, weights="w")},
        {"holdout": mtl.summarize(DATA, "y ~ (1 | unit)")},
        {"family": "poison"},
        {"family": "poisson", "sigma2": 1.0},
        {"threads": 0},
        {"where": "x1 >"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_mistaken_option_is_refused_before_a_row_is_read(options):
    source = Blocks(DATA, 50)
    with pytest.raises(mtl.MtlError):
        mtl.fit(source, FORMULA, **options)
    assert source.reads == 0


def test_max_subgroups_binds_beside_lam():
    assert mtl.fit(DATA, FORMULA, lam=0.001).n_subgroups > 2
    assert mtl.fit(DATA, FORMULA, lam=0.001, max_subgroups=2).n_subgroups == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.score(mtl.summarize(DATA, FORMULA, weights="w")), "different weights"),
        (lambda fit: fit.score(mtl.summarize(DATA, FORMULA), where="z > 0"), "needs the rows"),
        (lambda fit: fit.coef_table(clustered="year"), "not 'year'"),
        (lambda fit: fit.export("units.csv", tabel="units"), "Did you mean 'table'"),
        (lambda fit: fit.plot.units(term="z"), "Did you mean 'terms'"),
        (lambda fit: mtl.heterogeneity(DATA), "takes Summaries"),
    ],
)
def test_mistakes_with_a_fit_are_named(call, message):
    with pytest.raises(mtl.MtlError, match=message):
        call(mtl.fit(DATA, FORMULA))
