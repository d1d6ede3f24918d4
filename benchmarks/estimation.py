"""`kalman_smoother` beside dynamax's and cuthbert's, in float32."""

import statistics
import warnings
from functools import partial

import cuthbert
import jax.numpy as jnp
import numpy as np
from cuthbert.gaussian.kalman import build_filter, build_smoother
from timing import compiled, duration, progress, race, table

import jaxpolicy as jp

with warnings.catch_warnings(action="ignore"):  # a dependency of its own uses deprecated names
    from dynamax.linear_gaussian_ssm.inference import lgssm_smoother, make_lgssm_params

SIZES = [  # readings, states, sensors, whether the dynamics change with time
    (100, 2, 1, False),
    (1000, 3, 3, True),
    (300, 4, 2, False),
    (200, 6, 3, True),
    (500, 8, 8, False),
    (200, 12, 6, False),
    (100, 14, 7, True),
    (300, 16, 4, False),
    (200, 20, 10, False),
    (200, 20, 10, True),
]


def problem(horizon, n, p, varying):
    """A, W, C, V and the readings of a stable system."""
    rng, time = np.random.default_rng(0), (horizon,) * varying
    A, root = 0.97 * np.linalg.qr(rng.normal(size=(*time, n, n))).Q, rng.normal(size=(*time, n, n))
    W = 0.1 * (root @ root.mT / n + 0.1 * np.eye(n))
    parts = A, W, rng.normal(size=(p, n)), np.eye(p), rng.normal(size=(horizon, p))
    return [jnp.asarray(part, jnp.float32) for part in parts]


def ours(A, W, C, V, y):
    A, W = (a[1:] if a.ndim == 3 else a for a in (A, W))  # dynamax ignores the first
    n, p = C.shape[::-1]
    dynamics, sensor = jp.LinearGaussian(A, jnp.zeros(n), W), jp.LinearGaussian(C, jnp.zeros(p), V)
    found, info = jp.kalman_smoother(dynamics, sensor, jp.Gaussian(jnp.zeros(n), jnp.eye(n)), y)
    return found.mean, found.cov, info.log_likelihood


def by_dynamax(A, W, C, V, y):
    n = C.shape[1]
    found = lgssm_smoother(make_lgssm_params(jnp.zeros(n), jnp.eye(n), A, W, C, V), y)
    return found.smoothed_means, found.smoothed_covariances, found.marginal_loglik


def by_cuthbert(A, W, C, V, y):
    """Its chain starts one move before the first reading, so that move is made to do nothing."""
    (p, n), (W, V) = C.shape, map(jnp.linalg.cholesky, (W, V))

    def move(t):
        now = [a[t - 1] if a.ndim == 3 else a for a in (A, W)]
        return jnp.where(t > 1, now[0], jnp.eye(n)), jnp.zeros(n), jnp.where(t > 1, now[1], 0)

    method = build_filter(jnp.zeros(n), jnp.eye(n), move, lambda t: (C, jnp.zeros(p), V, y[t - 1]))
    states = cuthbert.filter(method, jnp.arange(1, len(y) + 1), method.init_prepare())
    found = cuthbert.smoother(build_smoother(move), states)
    root = found.chol_cov[1:]
    return found.mean[1:], root @ root.mT, states.log_normalizing_constant[-1]


def kalman():
    rows, ratios = [], []
    for size in SIZES:
        data = problem(*size)
        ways = [compiled(function, *data) for function in (ours, by_dynamax, by_cuthbert)]
        for peer, _ in ways[1:]:
            for found, expected in zip(ways[0][0](*data), peer(*data), strict=True):
                assert np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()
        own, *peers = race({i: partial(f, *data) for i, (f, _) in enumerate(ways)}).values()
        ratios.append(peers[0] / own)
        name = "{}, {}, {}".format(*size) + ", varying" * size[-1]
        cells = [duration(own), f"**{ratios[-1]:.1f}×**", f"{peers[1] / own:.1f}×"]
        rows.append(progress([name, *cells, f"{ways[0][1]:.1f} s / {ways[1][1]:.1f} s"]))
    text = f"Geometric mean {statistics.geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×."
    header = ["Readings, n, p", "jaxpolicy", "dynamax", "cuthbert", "Compile"]
    return ratios, f"{text}\n\n{table(header, rows)}"
