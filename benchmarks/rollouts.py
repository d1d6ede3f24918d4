"""Fits from five rollouts: their errors and times beside Guided Policy Search and ridge."""

import statistics
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scoring import GPS_ERRORS, dynamics_scores, ridge_errors, transitions
from sklearn.mixture import GaussianMixture
from tasks import TASKS
from timing import duration, race, table

import jaxpolicy as jp

SHARED = Path(__file__).parents[2] / "shared"


def gps_route(states, actions):
    """A 20-component mixture as the prior, then a NumPy fit per step."""
    rows = np.concatenate([transitions(states, actions), states[:, 1:]], axis=-1, dtype=float)
    (count, horizon, size), d = rows.shape, states.shape[-1] + actions.shape[-1]
    mixture = GaussianMixture(20, random_state=0).fit(rows.reshape(-1, size))
    shares = mixture.predict_proba(rows.reshape(-1, size)).reshape(count, horizon, -1).mean(0)
    gains = []
    for step, share in zip(rows.swapaxes(0, 1), shares, strict=True):
        gaps, shift = mixture.means_ - share @ mixture.means_, step.mean(0) - share @ mixture.means_
        scatter = np.tensordot(share, mixture.covariances_, 1) + gaps.T * share @ gaps
        scatter += count * np.cov(step.T, bias=True) + count / (count + 1) * np.outer(shift, shift)
        gains.append(np.linalg.solve(scatter[:d, :d], scatter[:d, d:]).T)
    return gains


def fit_dynamics():
    rows, ratios, gains = [], [], []
    for name, gps_error in GPS_ERRORS.items():
        data = np.load(SHARED / f"reference/few_rollouts/{name}.npz")
        train = data["x_train"], data["u_train"]
        dynamics, _ = jp.fit_dynamics(*train)
        error, calibration = dynamics_scores(TASKS[name], dynamics, data["x_test"], data["u_test"])
        times = race({"ours": partial(jp.fit_dynamics, *train), "GPS": partial(gps_route, *train)})
        ratios.append(times["GPS"] / times["ours"])
        gains.append(gps_error / error)
        scores = [f"{error:.4f}", gps_error, f"{gains[-1]:.1f}×", f"{calibration:.2f}"]
        rows.append([name, *scores, *map(duration, times.values()), f"{ratios[-1]:.1f}×"])
    header = ["Task", "Model error", "GPS's", "Ratio", "Calibration", "Time", "GPS route", "Ratio"]
    text = f"{statistics.geometric_mean(gains):.1f}× less model error, as a geometric mean."
    return ratios, f"{text}\n\n{table(header, rows)}"


def fit_policy():
    rows, gains = [], []
    for name, task in TASKS.items():
        guess, m = jnp.zeros((task.horizon, len(task.r))), len(task.r)
        policy, _ = jp.ilqr(task.step, task.cost, task.final_cost, task.x0, guess)
        for share in (0.02, 0.1, 0.5):
            noisy = replace(policy, cov=(share * task.exploration) ** 2 * jnp.eye(m))
            states, u = task.rollouts(jax.random.key(7), noisy, 55)
            x, truth = states[:, :-1], policy.mean(states[5:, :-1])
            error = np.sqrt(np.mean((jp.fit_policy(x[:5], u[:5])[0].mean(x[5:]) - truth) ** 2))
            gains.append(ridge_errors(x[:5], u[:5], x[5:], truth).min() / error)
        rows.append([name, *(f"{gain:.2f}×" for gain in gains[-3:])])
    text = f"{statistics.geometric_mean(gains):.1f}× less error, as a geometric mean."
    return [], f"{text}\n\n{table(['Task', 'Noise 0.02', 'Noise 0.1', 'Noise 0.5'], rows)}"


def robot_log():
    log = np.load(SHARED / "data/robot/acrobot_tvlqr.npz")
    x, u, rows = log["states"], log["torques_commanded"][:, :-1], []
    for fit, inputs, outputs in (
        (jp.fit_policy, x[:, :-1], u),
        (jp.fit_dynamics, transitions(x, u), x[:, 1:]),
    ):
        pooled, _ = jp.fit_affine(*(a[:7].reshape(-1, a.shape[-1]) for a in (inputs, outputs)))
        models = fit(x[:7], u[:7])[0], pooled
        errors = [np.sqrt(np.mean((model.mean(inputs[7:]) - outputs[7:]) ** 2)) for model in models]
        errors.append(ridge_errors(inputs[:7], outputs[:7], inputs[7:], outputs[7:]).min())
        rows.append([f"`{fit.__name__}`", *(f"{error:.3f}" for error in errors)])
    return [], table(["Fit", "Error", "One global fit", "Best ridge per step"], rows)


def scaling():
    rows = []
    for count, horizon in [(10, 100), (100, 100), (10, 1000)]:
        task = replace(TASKS["arm2"], horizon=horizon)
        data = task.rollouts(jax.random.key(0), task.first_policy(), count)
        row = [f"{count} × {horizon}"]
        for fit in (jp.fit_dynamics, jp.fit_policy):
            ready = jax.jit(fit).lower(*data).compile()
            scratch = ready.memory_analysis().temp_size_in_bytes
            row += [duration(race({"": partial(ready, *data)})[""]), f"{scratch / 1e6:.1f} MB"]
        rows.append(row)
    return [], table(
        ["Rollouts × steps", "`fit_dynamics`", "Scratch", "`fit_policy`", "Scratch"], rows
    )


def fit_mixture():
    rows, ratios = [], []
    for name, count in [("pendulum", 5), ("cartpole", 20), ("arm7", 5), ("arm7", 20)]:
        task = TASKS[name]
        states, actions = task.rollouts(jax.random.key(0), task.first_policy(), count)
        x, u = (a.reshape(-1, a.shape[-1]) for a in (transitions(states, actions), states[:, 1:]))
        calls = {}
        for limit in (5, 25):  # the difference leaves out each one's start
            peer = GaussianMixture(20, max_iter=limit, tol=0, random_state=0)
            options = {"max_iterations": limit, "tolerance": 0.0}
            calls["ours", limit] = partial(jp.fit_mixture, jax.random.key(0), x, u, 20, **options)
            calls["theirs", limit] = partial(peer.fit, np.hstack([x, u], dtype=float))
        with warnings.catch_warnings(action="ignore"):
            times = race(calls, rounds=3)
        ours, theirs = ((times[who, 25] - times[who, 5]) / 20 for who in ("ours", "theirs"))
        ratios.append(theirs / ours)
        rows.append(
            [
                f"{len(x)} × {x.shape[1] + u.shape[1]}",
                duration(ours),
                duration(theirs),
                f"{ratios[-1]:.1f}×",
            ]
        )
    return ratios, table(["Rows × coordinates", "One iteration", "scikit-learn", "Ratio"], rows)
