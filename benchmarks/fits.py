"""`jit(vmap(fit_affine))` beside what one would write instead, in float32."""

import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import compiled, duration, progress, race, table

import jaxpolicy as jp

SIZES = [  # steps, samples, states, actions
    (30, 10, 3, 1),
    (100, 20, 4, 1),
    (150, 24, 10, 3),
    (100, 50, 14, 7),
    (1000, 64, 12, 4),
    (10_000, 32, 6, 2),
    (200, 500, 2, 1),
    (2000, 100, 8, 3),
    (300, 200, 30, 8),
    (100, 10_000, 14, 7),
    (50, 512, 100, 20),
]
FEW_SAMPLE_SIZES = [(40, 3, 5, 2), (120, 5, 12, 4), (80, 16, 30, 8)]
PRIOR_SIZES = [  # steps, rollouts, inputs, outputs
    (50, 5, 3, 2),
    (100, 20, 4, 1),
    (200, 5, 6, 4),
    (80, 12, 9, 6),
    (300, 10, 12, 3),
    (100, 5, 14, 7),
    (50, 8, 20, 14),
    (120, 20, 20, 5),
]


def samples(steps, count, n, m, like_rollouts=False):
    """Independent data, or condition number 30 with 1% noise and one start state at step 0."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps, count, n))
    if like_rollouts:
        x = x * np.geomspace(1, 1 / 30, n) @ np.linalg.qr(rng.normal(size=(steps, n, n)))[0]
    gain = rng.normal(size=(steps, n, m))
    noise = (x @ gain).std(1, keepdims=True) * (0.01 if like_rollouts else 0.3)
    if like_rollouts:
        x[0] = x[0, 0]
    u = x @ gain + noise * rng.normal(size=(steps, count, m))
    return jnp.asarray(x, jnp.float32), jnp.asarray(u, jnp.float32)


def by_cholesky(x, u):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(x.T @ x), x.T @ u)


def by_qr(x, u):
    q, r = jnp.linalg.qr(x)
    return jax.scipy.linalg.solve_triangular(r, q.T @ u)


def by_lstsq(x, u):
    return jnp.linalg.lstsq(x, u)[0]


def by_numpy(x, u):
    # A constant step would stop the whole batch with an error.
    jitter = np.float32(1e-8) * np.eye(x.shape[-1], dtype=x.dtype)
    return np.linalg.solve(x.mT @ x + jitter, x.mT @ u)


def centred_fit(solve, x, u):
    x_mean, u_mean = x.mean(-2, keepdims=True), u.mean(-2, keepdims=True)
    x, u = x - x_mean, u - u_mean
    gain = solve(x, u)
    residuals = u - x @ gain
    k = (u_mean - x_mean @ gain)[..., 0, :]
    return jp.LinearGaussian(gain.mT, k, residuals.mT @ residuals / x.shape[-2])


def gram_alone(x, u):
    z = jnp.concatenate([x, u], axis=-1)
    return z.T @ z


def check(answers, x, u):
    """Hold our answers to the library's own promise, and the peers' gains to ten times that.

    Step 0 is left out: on data like rollouts its states are constant, and some peers give NaN.
    """
    exact = centred_fit(by_numpy, np.float64(x), np.float64(u))
    for who, policy in answers.items():
        for name, tolerance in (("K", 1e-4 if who == "ours" else 1e-3), ("cov", 1e-2)):
            found, expected = getattr(policy, name)[1:], getattr(exact, name)[1:]
            error = np.abs(found - expected).max((1, 2)) / np.abs(expected).max((1, 2))
            assert error.max() <= tolerance, f"{who}: {name} is off by {error.max():.1e}"


def fit_affine():
    peers = {"lstsq": by_lstsq, "Cholesky": by_cholesky, "QR": by_qr}
    peers = {name: jax.jit(jax.vmap(partial(centred_fit, solve))) for name, solve in peers.items()}
    gram, rows, ratios = jax.jit(jax.vmap(gram_alone)), [], []
    for size in SIZES:
        ours, seconds = compiled(jax.vmap(jp.fit_affine), *samples(*size))
        for kind in ("independent", "rollouts"):
            data = samples(*size, kind == "rollouts")
            calls = {name: partial(f, *data) for name, f in ({"ours": ours} | peers).items()}
            calls["NumPy"] = partial(centred_fit, by_numpy, *map(np.asarray, data))
            times = race(calls | {"Gram": partial(gram, *data)}, seconds_per_turn=0.06, pause=0.15)
            answers = {name: call() for name, call in calls.items()}
            check(answers | {"ours": answers["ours"][0]}, *data)
            own = times.pop("ours")
            ratios.append(min(times[name] for name in calls if name != "ours") / own)
            others = [f"{time / own:.2f}" for time in times.values()]
            cells = [duration(own), *others, f"**{ratios[-1]:.2f}**", f"{seconds:.1f} s"]
            rows.append(progress([str(size)[1:-1], kind, *cells]))
    header = [
        "T, M, n, m",
        "Data",
        "jaxpolicy",
        *peers,
        "NumPy",
        "Gram alone",
        "Fastest peer",
        "Compile",
    ]
    means = [statistics.geometric_mean(part) for part in (ratios, ratios[::2], ratios[1::2])]
    text = "Geometric mean {:.2f}× ({:.2f}× on independent data, {:.2f}× on data like rollouts)"
    text = text.format(*means)
    return ratios, f"{text}, least {min(ratios):.2f}×.\n\n{table(header, rows)}"


def few_samples():
    peer, rows, ratios = jax.jit(jax.vmap(partial(centred_fit, by_lstsq))), [], []
    for size in FEW_SAMPLE_SIZES:
        # lstsq's smallest gain is ours only where every coordinate has the same spread.
        x, u = samples(*size)
        data = x / x.std(1, keepdims=True), u
        ours, seconds = compiled(jax.vmap(jp.fit_affine), *data)
        errors = np.abs(ours(*data)[0].K - peer(*data).K).max((1, 2))
        assert np.median(errors) <= 1e-4
        own, theirs = race({"ours": partial(ours, *data), "peer": partial(peer, *data)}).values()
        ratios.append(theirs / own)
        cells = [duration(own), duration(theirs), f"**{ratios[-1]:.2f}**", f"{seconds:.1f} s"]
        rows.append(progress([str(size)[1:-1], *cells]))
    return ratios, table(["T, M, n, m", "jaxpolicy", "lstsq", "Ratio", "Compile"], rows)


def by_update(x, u, prior):
    """The normal-inverse-Wishart update, conditioned on x by a Cholesky factorisation."""
    (count, n), z = x.shape, jnp.concatenate([x, u], axis=-1)
    share, gap, z = count / (count + prior.count), z.mean(0) - prior.mean, z - z.mean(0)
    mean = prior.mean + share * gap
    cov = share * z.T @ z / count + (1 - share) * (prior.cov + share * jnp.outer(gap, gap))
    K = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(cov[:n, :n]), cov[:n, n:]).T
    return jp.LinearGaussian(K, mean[n:] - K @ mean[:n], cov[n:, n:] - K @ cov[:n, n:])


def fit_with_prior():
    peer, rows, ratios = jax.jit(jax.vmap(by_update, (1, 1, None))), [], []
    for steps, count, n, m in PRIOR_SIZES:
        x, u = (a[1] for a in samples(2, count * steps, n, m, like_rollouts=True))
        rollouts = (a.reshape(count, steps, -1) for a in (x, u))
        data = *rollouts, jp.moments(x, u).with_count(n + 1)
        ours, seconds = compiled(jax.vmap(jp.fit_with_prior, (1, 1, None)), *data)
        found, expected = ours(*data)[0].K, peer(*data).K
        assert np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()
        own, theirs = race({"ours": partial(ours, *data), "peer": partial(peer, *data)}).values()
        ratios.append(theirs / own)
        cells = [duration(own), duration(theirs), f"**{ratios[-1]:.2f}**", f"{seconds:.1f} s"]
        rows.append(progress([f"{steps}, {count}, {n}, {m}", *cells]))
    text = f"Geometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×."
    header = ["T, N, n, m", "jaxpolicy", "Cholesky", "Ratio", "Compile"]
    return ratios, f"{text}\n\n{table(header, rows)}"
