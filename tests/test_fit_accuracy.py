"""The fit on data where the usual methods fail, alone and as one lane of a batch."""

import re

import jax
import numpy as np
import pytest
import scipy.linalg
from support import (
    assert_close,
    exact_fit,
    lane,
    noisy_samples,
    relative_error,
    shared,
    smallest_gain,
)

import jaxpolicy as jp

fit_lanes = jax.jit(jax.vmap(jp.fit_affine))


def fits_in_every_setting(x, u, large=600):
    """The fit alone, from moments, and among well-behaved problems in a small and a large batch."""
    yield jp.fit_affine(x, u)
    yield jp.fit_moments(jp.moments(x, u))
    for lanes in (3, large):
        xs, us = noisy_samples(np.random.default_rng(1), len(x), x.shape[1], u.shape[1], (lanes,))
        xs[-2], us[-2] = x, u
        yield lane(fit_lanes(xs.astype(x.dtype), us.astype(x.dtype)), -2)


def hard_cases(rng, count, n, m, dtype):
    def samples(condition=1.0, noise=0.1):
        rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
        x = rng.normal(size=(count, n)) * np.geomspace(1, 1 / condition, n) @ rotation
        signal = x @ rng.normal(size=(n, m))
        return x, signal + noise * signal.std(0) * rng.normal(size=(count, m))

    x, u = samples()
    yield "units", x * np.geomspace(1e-4, 1e4, n), u * np.geomspace(1e4, 1e-4, m)
    yield "means", x + 1e4, u + 1e4
    yield "outlier first", *(np.vstack([30 * a[:1], a[1:]]) for a in (x, u))
    yield "few values", np.sign(x) * 0.37, u
    for condition in [10, 30, 100, 300, 1e3, 1e4] + [1e6, 1e8, 1e10] * (dtype == np.float64):
        yield f"condition {condition:g}", *samples(condition)
    yield "little noise", *samples(noise=3e-4)
    yield "like a rollout", *samples(30, 0.01)


def householder_gain(x, u):
    q, r = scipy.linalg.qr(x - x.mean(0), mode="economic")
    return scipy.linalg.solve_triangular(r, q.T @ (u - u.mean(0))).T


@pytest.mark.parametrize(
    ("count", "n", "m", "large"),
    [(200, 8, 3, 600), (30, 4, 4, 600), (50, 1, 1, 600), (400, 100, 5, 20), (2500, 3, 2, 40)],
)
def test_hard_data(rng, dtype, count, n, m, large):
    gain_tolerance, cov_tolerance = (1e-4, 1e-2) if dtype == np.float32 else (1e-12, 1e-5)
    for name, x, u in hard_cases(rng, count, n, m, dtype):
        x, u = x.astype(dtype), u.astype(dtype)
        exact = exact_fit(x, u)
        units = x.std(0, dtype=float) / u.std(0, dtype=float)[:, None]
        householder = relative_error(householder_gain(x, u) * units, exact.K * units)
        allowed = gain_tolerance if name == "means" else max(gain_tolerance, 10 * householder)
        noise = np.sqrt(np.diag(exact.cov))
        for policy, info in fits_in_every_setting(x, u, large):
            assert (info.status, info.rank, policy.K.dtype) == (jp.Status.OK, n, dtype), name
            assert relative_error(policy.K * units, exact.K * units) <= allowed, name
            assert np.abs((policy.cov - exact.cov) / np.outer(noise, noise)).max() <= cov_tolerance
            assert (policy.cov == policy.cov.T).all()


NIST_DIGITS = dict.fromkeys(["Norris", "Pontius", "NoInt1", "NoInt2", "Longley"], 8)
NIST_DIGITS |= {"Wampler1": 8, "Wampler2": 8, "Wampler3": 8, "Wampler4": 7, "Wampler5": 5}


@pytest.mark.parametrize(("name", "digits"), [*NIST_DIGITS.items(), ("Filip", 6)])
def test_nist(x64, name, digits):
    path = shared(f"data/nist/{name}.dat")
    certified = np.array(re.findall(r"^\s*B\d+\s+(\S+)", path.read_text(), re.M), float)
    data = np.loadtxt(path, skiprows=60)
    u, x, intercept = data[:, :1], data[:, 1:], not name.startswith("NoInt")
    if name != "Longley":
        x = x ** np.arange(1, len(certified) - intercept + 1)
    policies, _ = jp.fit_affine(np.stack([x] * 3), u, intercept=intercept)
    policy, info = jp.fit_affine(x, u, intercept=intercept)
    assert info.ok
    for fit in (policy, policies[1]):
        found = np.concatenate([fit.k[: int(intercept)], fit.K[0]])
        np.testing.assert_allclose(found, certified, rtol=10.0**-digits)


def deficient_cases(rng, count):
    x, u = noisy_samples(rng, count, 6, 2)
    x = np.round(x * 64) / 64 * [1, 2**-10, 1, 2**10, 1, 1]  # so that sums are exact in float32
    yield np.tile(x[0] + 0.3, (count, 1)), u, 0
    yield np.column_stack([x[:, :5], np.full(count, 0.3)]), u, 5
    yield np.column_stack([x[:, :5], x[:, 1]]), u, 5
    yield np.column_stack([x[:, :4], x[:, 0] + x[:, 2], 4 * x[:, 3]]), u, 4
    yield x[np.arange(count) % 3], u, 2


@pytest.mark.parametrize(("count", "large"), [(120, 600), (70_000, 5)])
def test_states_that_do_not_span_every_direction(rng, dtype, count, large):
    for x, u, rank in deficient_cases(rng, count):
        x, u = x.astype(dtype), u.astype(dtype)
        K, spread = smallest_gain(x, u), x.std(0, dtype=float)
        for policy, info in fits_in_every_setting(x, u, large):
            assert (info.status, info.rank) == (jp.Status.OK, rank)
            tolerance = 1e-4 if dtype == np.float32 else 1e-11
            np.testing.assert_allclose(policy.K * spread, K * spread, atol=tolerance * u.std())
            assert (policy.K[:, np.ptp(x, axis=0) == 0] == 0).all()
            assert_close(policy.cov, np.cov((u - x @ K.T).T, bias=True), 100 * tolerance)


@pytest.mark.parametrize("count", [1, 5, 9])
def test_samples_too_few_to_show_noise(rng, dtype, count):
    x, u = (a.astype(dtype) for a in noisy_samples(rng, count, 8, 2))
    for policy, info in fits_in_every_setting(x, u):
        assert (info.status, info.rank) == (jp.Status.UNDERDETERMINED, count - 1)
        assert_close(policy.K, smallest_gain(x, u), 1e-4 if dtype == np.float32 else 1e-11)
        assert_close(policy.mean(x), u, 1e-5)
        assert np.abs(policy.cov).max() < 1e-9
    with pytest.raises(jp.StatusError, match="fit_with_prior or fit_policy"):
        info.check()


def test_cov_is_positive_semidefinite_when_it_is_singular(rng, dtype):
    x, u = noisy_samples(rng, 40, 3, 1, (500,), noise=0.3)
    u = np.concatenate([u, 0.7 * u, x[..., :1]], axis=-1)
    values = np.linalg.eigvalsh(
        np.array(jp.fit_affine(x.astype(dtype), u.astype(dtype))[0].cov, float)
    )
    assert (values[:, 0] >= -4 * np.finfo(dtype).eps * values[:, -1]).all()


@pytest.mark.parametrize(
    ("lanes", "count", "n"), [(40_000, 12, 3), (1, 70_000, 2), (30, 70_000, 3)]
)
def test_large_batches_agree_with_numpy(rng, dtype, lanes, count, n):
    x, u = (a.astype(dtype) for a in noisy_samples(rng, count, n, 1, (lanes,)))
    xc, uc = (a - a.mean(1, keepdims=True, dtype=float) for a in (x, u))
    gain = np.linalg.solve(xc.mT @ xc, xc.mT @ uc)
    residuals = uc - xc @ gain
    weights = np.ones((lanes, count), dtype)
    for policy, info in (
        fit_lanes(x, u),
        fit_lanes(x, u, weights),
        jp.fit_moments(jp.moments(x, u)),
    ):
        assert info.ok.all()
        assert_close(policy.K, gain.mT, 1e-4 if dtype == np.float32 else 1e-11)
        np.testing.assert_allclose(policy.cov, residuals.mT @ residuals / count, rtol=1e-2)


@pytest.mark.parametrize("unit", [1e-25, 1e-15, 1e22])
def test_units_whose_squares_leave_the_range_of_float32(rng, unit):
    x, u = noisy_samples(rng, 30, 3, 2)
    policy, info = jp.fit_affine((x * unit).astype(np.float32), u.astype(np.float32))
    assert info.ok
    assert_close(np.array(policy.K, float) * unit, exact_fit(x, u).K, 1e-4)
