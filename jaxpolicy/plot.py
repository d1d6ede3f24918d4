"""Pictures of policies, rollouts and fits. This needs the `plot` extra.

Each function draws on the Matplotlib axis `ax`, or on a new figure, and returns the axis.
"""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxpolicy.control.nonlinear.results import ILQRInfo
from jaxpolicy.fitting.linear.affine import FitInfo
from jaxpolicy.foundations.checks import shape_error
from jaxpolicy.learning.state import LearnerInfo
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian
from jaxpolicy.vocabulary.status import Status

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxpolicy.plot needs Matplotlib: install the `plot` extra.") from error

_MOST_LABELS = 10


def gains(
    policy: LinearGaussian,
    errors: ArrayLike | None = None,
    *,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """One row of `K[T, m, n]` over time, in bands of two standard `errors[T, m, n]`."""
    K = np.asarray(policy.checked().K)
    if K.ndim != 3:
        raise shape_error("policy.K", K.shape, "(T, m, n)", "Plot one time-varying policy.")
    ax = _axis(ax, "step", f"gain of output {output}")
    for j, gain in enumerate(K[:, output].T):
        (line,) = ax.plot(gain, label=f"input {j}")
        if errors is not None:
            _band(ax, gain, 2 * np.asarray(errors)[:, output, j], line.get_color())
    if K.shape[-1] <= _MOST_LABELS:
        ax.legend()
    return ax


def tube(
    states: ArrayLike, predicted: Gaussian, *, coordinate: int = 0, ax: Axes | None = None
) -> Axes:
    """Rollouts `states[N, T+1, n]` inside two standard deviations of their `marginals`."""
    states, predicted = np.asarray(states), predicted.checked("predicted")
    if states.ndim != 3 or predicted.mean.ndim != 2:
        mend = f"`predicted.mean` has shape {predicted.mean.shape}: pass marginals' first result."
        raise shape_error("states", states.shape, "(N, T+1, n)", mend)
    ax, i = _axis(ax, "step", f"state {coordinate}"), range(states.shape[-1])[coordinate]
    mean, spread = np.asarray(predicted.mean[:, i]), np.sqrt(predicted.cov[:, i, i])
    lines = ax.plot(states[..., i].T, color="0.3", linewidth=0.6)
    (centre,) = ax.plot(mean, color="C0")
    _band(ax, mean, 2 * spread, "C0")
    ax.legend([lines[0], centre], ["rollouts", "predicted ± 2σ"])
    return ax


def diagnostics(info: FitInfo, *, ax: Axes | None = None) -> Axes:
    """Each step's rank and status and, for a rollout fit, its prior's share and held-out error."""
    status, rank = np.atleast_1d(info.status), np.atleast_1d(info.rank)
    ax = _axis(ax, "step", "share")
    ax.plot(rank / max(rank.max(), 1), drawstyle="steps-mid", label=f"rank / {max(rank.max(), 1)}")
    if (share := getattr(info, "prior_share", None)) is not None:
        ax.plot(share, linestyle="--", label="prior's share")
    if (errors := getattr(info, "held_out_error", None)) is not None:
        errors = np.ma.masked_invalid(np.asarray(errors))
        relative = (errors / errors.max(0)).mean(1)  # each output has its own units
        ax.plot(relative, label="held-out error / largest")
    for code in np.unique(status[status != Status.OK]):
        steps = np.flatnonzero(status == code)
        ax.plot(
            steps, np.full(len(steps), -0.04), "|", color=f"C{code + 2}", label=Status(code).name
        )
    ax.set_ylim(-0.08, 1.05)
    ax.legend()
    return ax


def learning_curve(
    history: Any, *, rollouts: int = 1, optimum: float | None = None, ax: Axes | None = None
) -> Axes:
    """Measured cost against experience. Several runs show as their median and 10% to 90% range.

    Args:
        history: A list of `LearnerInfo`, one stacked by `scan`, or costs `[..., updates]`.
        rollouts: How many rollouts each update took, to count those instead of updates.
    """
    if isinstance(history, (list, tuple)) and history and isinstance(history[0], LearnerInfo):
        history = np.stack([info.cost for info in history], axis=-1)
    costs = np.asarray(history.cost if isinstance(history, LearnerInfo) else history)
    costs = costs.reshape(-1, costs.shape[-1])
    ax = _axis(ax, "update" if rollouts == 1 else "rollouts", "cost")
    spent = rollouts * np.arange(1, costs.shape[1] + 1)
    low, middle, high = np.quantile(costs, [0.1, 0.5, 0.9], axis=0, method="nearest")
    label = "measured" if len(costs) == 1 else f"median of {len(costs)}"
    (line,) = ax.plot(spent, middle, marker=".", label=label)
    ax.fill_between(spent, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if optimum is not None:
        ax.axhline(optimum, color="grey", linestyle=":", label="optimum")
    if low.min() > 0 and middle.max() > 10 * middle.min():
        ax.set_yscale("log")
    ax.legend()
    return ax


def convergence(info: ILQRInfo, *, ax: Axes | None = None) -> Axes:
    """The cost after each iteration of `ilqr`, and on a second scale any violation."""
    if info.status.ndim:
        raise shape_error("info.status", info.status.shape, "()", "Plot one problem of the batch.")
    cost, violation = (np.asarray(part)[: int(info.iterations) + 1] for part in info.history)
    ax = _axis(ax, "iteration", "cost")
    lines = ax.plot(cost, marker=".", label="cost")
    if cost.min() > 0 and cost.max() > 10 * cost.min():
        ax.set_yscale("log")
    if (violation > 0).any():
        right = ax.twinx()
        right.set_ylabel("violation")
        broken = np.ma.masked_equal(violation, 0)
        lines += right.semilogy(broken, "C1", marker=".", label="violation")
    ax.legend(handles=lines)
    return ax


def _axis(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = plt.figure(layout="constrained").add_subplot() if ax is None else ax
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return ax


def _band(ax: Axes, centre: np.ndarray, reach: np.ndarray, color: Any) -> None:
    steps = np.arange(len(centre))
    style: dict[str, Any] = {"color": color, "alpha": 0.2, "linewidth": 0}
    ax.fill_between(steps, centre - reach, centre + reach, **style)
    if np.isinf(reach).any():  # nothing is known there, so the band fills the axes
        ax.fill_between(steps, 0, 1, np.isinf(reach), transform=ax.get_xaxis_transform(), **style)
