"""The penalties and the ADMM solver against brute force and a convex solver."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.datasets import simulate
from mtl_stream.fusion import admm
from mtl_stream.fusion.admm import Problem, Solver
from mtl_stream.fusion.admm_kernel import shrink
from mtl_stream.fusion.penalties import PENALTIES

# The derivatives, as published, from which the values are integrated.
SLOPES = {
    "l1": lambda t, lam: lam + 0 * t,
    "mcp": lambda t, lam: np.maximum(lam - t / 3.7, 0),
    "scad": lambda t, lam: np.where(t <= lam, lam, np.maximum(3.7 * lam - t, 0) / 2.7),
    "tlp": lambda t, lam: lam * (t < 1.85 * lam),
}


@pytest.mark.parametrize("name", PENALTIES)
@given(lam=st.floats(0.1, 2), rho=st.floats(0.8, 3))
def test_proximal_step_equals_brute_force(name, lam, rho):
    grid, step = np.linspace(0, 10, 20_001, retstep=True)
    values = np.append(0, np.cumsum(SLOPES[name](grid[:-1] + step / 2, lam)) * step)
    rule = tuple(map(float, PENALTIES[name].shrinkage(lam, rho, PENALTIES[name].gamma)))
    for length in np.linspace(0, 9, 40):
        ours = length * shrink(length, rule)
        cost = np.interp(ours, grid, values) + rho / 2 * (ours - length) ** 2
        assert cost <= (values + rho / 2 * (grid - length) ** 2).min() + 1e-3


def random_problem(n, size=None):
    rng = np.random.default_rng(n)
    rows = rng.normal(size=(n, 8, 5))
    rows[:, :, -1] += 3 * (np.arange(n) % 2)[:, None] * rows[:, :, 0] + rows[:, :, 2]
    grams = rows.mT @ rows / 500
    size = np.ones(n) if size is None else size
    grams *= size[:, None, None]
    start = np.linalg.solve(grams[:, :2, :2], grams[:, :2, -1:])[:, :, 0]
    return rows, Problem(grams[:, :2], grams[:, 2:, 2:].sum(axis=0), size, start)


@pytest.mark.parametrize(("n", "share"), [(7, 0.1), (8, 0.4), (8, 0.6)])
def test_l1_solution_equals_a_convex_solver(n, share):
    cp = pytest.importorskip("cvxpy")
    size = np.linspace(0.5, 2, n)
    rows, problem = random_problem(n, size)
    solver = Solver(problem, PENALTIES["l1"])
    lam = share * solver.largest_lam()
    found = solver.solve(lam, tolerance=1e-18, max_iterations=100_000)

    theta, beta = cp.Variable((n, 2)), cp.Variable(2)
    loss = sum(
        size[i]
        * cp.sum_squares(rows[i, :, -1] - rows[i, :, :2] @ theta[i] - rows[i, :, 2:4] @ beta)
        for i in range(n)
    )
    pairs = zip(*np.triu_indices(n, 1), strict=True)
    penalty = sum(size[i] * size[j] * cp.norm(theta[i] - theta[j]) for i, j in pairs)
    cp.Problem(cp.Minimize(loss + 1000 * lam * penalty)).solve(solver="CLARABEL")
    assert found.converged
    np.testing.assert_allclose(found.theta, theta.value, atol=2e-4)
    together = np.linalg.norm(theta.value[:, None] - theta.value, axis=2) < 1e-3
    np.testing.assert_array_equal(found.labels[:, None] == found.labels, together)


@pytest.mark.parametrize("name", PENALTIES)
def test_path_runs_from_one_subgroup_to_all_apart(name):
    sizes = [step.n_subgroups for step in Solver(random_problem(9)[1], PENALTIES[name]).path(0.7)]
    assert (sizes[0], sizes[-1]) == (1, 9)


@pytest.fixture(scope="module")
def paper_case():
    truth = simulate(n_units=40, rows_per_unit=512, n_subgroups=3, seed=1)
    return truth, mtl.summarize(truth.data, truth.formula)


@pytest.mark.parametrize("known", [{}, {"psi": 0.3, "sigma2": 1.0}])
@pytest.mark.parametrize("penalty", ["mcp", "scad", "tlp"])
def test_published_method_finds_the_oracle(paper_case, penalty, known):
    truth, summaries = paper_case
    fit = mtl.fuse(summaries, method="paper", penalty=penalty, **known)
    oracle = mtl.fuse(summaries, labels=truth.labels, **known)
    assert fit.labels.equals(oracle.labels)
    np.testing.assert_allclose(fit.alpha, oracle.alpha, rtol=1e-9)
    chosen = fit.path.isel(step=int(np.nanargmin(fit.path.criterion.values)))
    assert chosen.n_subgroups == 3
    np.testing.assert_allclose(chosen.theta, fit.alpha.to_numpy()[fit.labels], atol=0.1)
    assert (
        mtl.fuse(
            summaries, method="paper", penalty=penalty, lam=float(chosen.lam), **known
        ).n_subgroups
        == 3
    )


@pytest.mark.parametrize("n_subgroups", [4, 5])
def test_published_method_gives_the_number_asked_for(paper_case, n_subgroups):
    fit = mtl.fuse(paper_case[1], method="paper", n_subgroups=n_subgroups)
    assert fit.n_subgroups == n_subgroups


def test_admm_that_does_not_converge_says_so(paper_case, monkeypatch):
    monkeypatch.setitem(admm.Solver.solve.__kwdefaults__, "max_iterations", 3)
    with pytest.warns(mtl.ConvergenceWarning, match="ADMM at lam=0.8"):
        fit = mtl.fuse(paper_case[1], method="paper", lam=0.8)
    assert not fit.converged
    assert not fit.path.converged.any()
    assert "DID NOT CONVERGE" in fit.summary()


def test_all_pairs_of_too_many_units_are_refused():
    n_units = 300_000
    rows = {"unit": np.arange(2 * n_units) // 2, "y": np.sin(np.arange(2 * n_units))}
    with pytest.raises(mtl.LimitError, match=r"every pair of the 300,000 units.*GB.*refined"):
        mtl.fit(rows, "y ~ (1 | unit)", method="paper")
