"""Fits from five rollouts: their errors and times beside Guided Policy Search and ridge."""

import statistics
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scoring import GPS_ERRORS, dynamics_scores, next_readings, ridge_errors, transitions
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from tasks import TASKS
from timing import duration, fastest, on_one_thread, progress, race, table

import jaxpolicy as jp

SHARED = Path(__file__).parents[2] / "shared"


def gps_route(states, actions):
    """A 20-component mixture as the prior, then a NumPy fit per step. Also the mixture."""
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
    return gains, mixture


def fit_dynamics():
    rows, ratios, gains = [], [], []
    for name, gps_error in GPS_ERRORS.items():
        data = np.load(SHARED / f"reference/few_rollouts/{name}.npz")
        train = data["x_train"], data["u_train"]
        dynamics, _ = jp.fit_dynamics(*train)
        error, calibration = dynamics_scores(TASKS[name], dynamics, data["x_test"], data["u_test"])
        route = partial(gps_route, *train)
        their_gains, mixture = route()
        assert mixture.converged_ and np.isfinite(their_gains).all()
        ours, theirs, _ = fastest([partial(jp.fit_dynamics, *train), route, on_one_thread(route)])
        ratios.append(theirs / ours)
        gains.append(gps_error / error)
        scores = [f"{error:.4f}", gps_error, f"{gains[-1]:.1f}×", f"{calibration:.2f}"]
        times = [duration(ours), duration(theirs), mixture.n_iter_, f"{ratios[-1]:.1f}×"]
        rows.append(progress([name, *scores, *times]))
    header = ["Task", "Model error", "Original GPS's", "Error ratio", "Calibration", "Time"]
    header += ["GPS route in scikit-learn", "Its EM iterations", "Time ratio"]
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
        rows.append(progress([name, *(f"{gain:.2f}×" for gain in gains[-3:])]))
    text = f"{statistics.geometric_mean(gains):.1f}× less error, as a geometric mean."
    return [], f"{text}\n\n{table(['Task', 'Noise 0.02', 'Noise 0.1', 'Noise 0.5'], rows)}"


def robot_log():
    log = np.load(SHARED / "data/robot/acrobot_tvlqr.npz")
    x, u, rows = log["states"], log["torques_commanded"][:, :-1], []
    dynamics, policy = jp.fit_dynamics(x[:7], u[:7]), jp.fit_policy(x[:7], u[:7])[0]
    for fit, predicted, inputs, outputs in (
        (jp.fit_policy, policy.mean(x[7:, :-1]), x[:, :-1], u),
        (jp.fit_dynamics, next_readings(*dynamics, x[7:], u[7:]), transitions(x, u), x[:, 1:]),
    ):
        pooled, _ = jp.fit_affine(*(a[:7].reshape(-1, a.shape[-1]) for a in (inputs, outputs)))
        errors = [
            np.sqrt(np.mean((guess - outputs[7:]) ** 2))
            for guess in (predicted, pooled.mean(inputs[7:]))
        ]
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
        rows.append(progress(row))
    return [], table(
        ["Rollouts × steps", "`fit_dynamics`", "Scratch", "`fit_policy`", "Scratch"], rows
    )


def whitened_transitions(task, count):
    """Rows of unit covariance, on which the two libraries' regularisers are most alike."""
    states, actions = task.rollouts(jax.random.key(0), task.first_policy(), count)
    rows = np.concatenate([transitions(states, actions), states[:, 1:]], axis=-1, dtype=float)
    rows = rows.reshape(-1, rows.shape[-1])
    return np.float32(np.linalg.svd(rows - rows.mean(0), full_matrices=False).U * len(rows) ** 0.5)


def their_mixture(rows, start, imagined, iterations):
    """A call of scikit-learn's EM from our start, for exactly this many iterations."""
    weights, precisions = np.float64(start.weights), np.linalg.inv(np.float64(start.covs))
    peer = GaussianMixture(
        len(weights),
        tol=0,
        max_iter=iterations,
        reg_covar=imagined * len(weights) / len(rows),
        weights_init=np.asarray(weights / weights.sum(), rows.dtype),
        means_init=np.array(start.means, rows.dtype),
        precisions_init=np.asarray((precisions + precisions.mT) / 2, rows.dtype),
    )
    return partial(peer.fit, rows)


def mixture_row(z, components=20, few=5, many=25):
    """The time of one iteration is a difference, which leaves out each library's set-up."""
    x, u = jnp.array_split(jnp.asarray(z), 2, axis=1)
    fit = partial(jp.fit_mixture, jax.random.key(0), x, u, components, tolerance=0.0)
    start, info = fit(max_iterations=0)
    ways = {}
    for limit in (few, many):
        ways[limit] = [partial(fit, start=start, max_iterations=limit)]
        for rows in (z, np.float64(z)):
            call = their_mixture(rows, start, float(info.imagined), limit)
            ways[limit] += [call, on_one_thread(call)]
    # A component with fewer rows than coordinates owes its volume to the regulariser alone.
    allowed = z.shape[1] * (0.02 if len(z) > components * z.shape[1] else 0.1)
    for limit, (ours, *peers) in ways.items():
        mixture, info = ours()
        likelihood = float(mixture.log_prob(x, u).mean())
        for peer in (call() for call in peers):
            assert info.iterations == peer.n_iter_ == limit
            assert abs(peer.score(z) - likelihood) <= allowed
    times = race({(n, i): call for n in ways for i, call in enumerate(ways[n])}, rounds=5)
    # Choosing by the longer run keeps noise in the difference from choosing the peer.
    best = min(range(1, len(ways[many])), key=lambda i: times[many, i])
    ours, theirs = ((times[many, i] - times[few, i]) / (many - few) for i in (0, best))
    return theirs / ours, [
        "{} × {}".format(*z.shape),
        duration(ours),
        duration(theirs),
        f"{theirs / ours:.1f}×",
        f"{info.iterations} / {peer.n_iter_}",
        f"{likelihood:.2f} / {peer.score(z):.2f}",
    ]


def fit_mixture():
    rows, ratios = [], []
    for name, count in [("pendulum", 5), ("cartpole", 20), ("arm7", 5), ("arm7", 20)]:
        # Stopping it at a fixed iteration is what makes scikit-learn warn.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Best performing initialization", ConvergenceWarning)
            ratio, row = mixture_row(whitened_transitions(TASKS[name], count))
        ratios.append(ratio)
        rows.append(progress(row))
    header = ["Rows × coordinates", "One iteration", "scikit-learn's", "Ratio", "Iterations"]
    return ratios, table([*header, "Log-likelihood"], rows)
