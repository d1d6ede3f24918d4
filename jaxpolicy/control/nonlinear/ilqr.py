"""Locally optimal controllers for nonlinear dynamics, costs and constraints."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpolicy.control.expansion import traced_costs
from jaxpolicy.control.nonlinear.progress import Settings
from jaxpolicy.control.nonlinear.results import ILQRInfo, WarmStart
from jaxpolicy.control.nonlinear.solution import solve
from jaxpolicy.control.nonlinear.start import Guess, Inputs
from jaxpolicy.control.nonlinear.task import FINAL_KINDS, Task
from jaxpolicy.foundations.checks import (
    as_floats,
    cast,
    checked_limits,
    checked_scalar,
    checked_state,
    require_shape,
    require_sizes,
    shape_error,
)
from jaxpolicy.foundations.numerics.products import epsilon
from jaxpolicy.foundations.transforms.tracing import STEP_INDEX, Traced
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# The history has room for this many iterations, or for a larger `max_iterations` up to the second.
_ITERATIONS, _LONGEST_HISTORY = 500, 10_000


def ilqr(
    step: Callable[[Array, Array, Array], Array],
    cost: Callable[[Array, Array, Array], Array],
    final_cost: Callable[[Array], Array],
    x0: ArrayLike,
    guess: ArrayLike | LinearGaussian | WarmStart,
    *,
    states: ArrayLike | None = None,
    limits: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    inequality: Callable[[Array, Array, Array], Array] | None = None,
    equality: Callable[[Array, Array, Array], Array] | None = None,
    final_inequality: Callable[[Array], Array] | None = None,
    final_equality: Callable[[Array], Array] | None = None,
    noise: ArrayLike | None = None,
    risk: ArrayLike | None = None,
    temperature: ArrayLike = 0.0,
    max_iterations: ArrayLike = _ITERATIONS,
    tolerance: ArrayLike | None = None,
    second_order: bool = True,
) -> tuple[LinearGaussian, ILQRInfo]:
    """Find a local minimum of Σₜ cost(xₜ, uₜ, t) + final_cost(x_T) with xₜ₊₁ = step(xₜ, uₜ, t).

    This is iterative LQR (Li and Todorov, 2004) with Newton's steps where they pay (Dunn and
    Bertsekas, 1989), and a primal-dual barrier for constraints (Forsgren and Gill, 1998).
    Derivatives, with respect to `x0`, `limits`, `noise`, `risk` and whatever the callables close
    over, are those of the optimum, not of the iterations.

    Args:
        x0: The start state, `[n]`.
        guess: `actions[T, m]`, a policy with `K[T, m, n]`, or another call's `info.warm_start`. It
            may break the constraints. A failed call's policy, which is all NaN, counts as zeros.
        states: `[T+1, n]`, a guess of the trajectory that need not obey the dynamics.
        limits: `(low, high)` on the actions, each a number, `[m]`, `[T, m]` or `None`. Roll the
            policy out with the same limits.
        inequality: A vector `inequality(x, u, t)` that must be ≤ 0 for t < T.
        equality: One that must be 0. `final_inequality(x)` and `final_equality(x)` hold at T.
        noise: `[n, n]` or `[T, n, n]`, the covariance of what each step adds to the state.
        risk: Under that noise, the policy breaks each inequality and each limit with at most this
            probability per step, to first order in the noise.
        temperature: The policy's covariance is temperature · Quu⁻¹.
        tolerance: Stop after a step that was predicted to save less than this share of the cost's
            variation along the path, with each constraint met to this share of its own, or to
            100 epsilons if that is more. The default is 1e-9 in float64 and 2e-7 in float32.
        second_order: If false, `step` and the constraints are differentiated only once. That
            compiles faster, but may converge slowly, or to a saddle.

    Returns:
        The policy uₜ = actionsₜ + Kₜ (x − statesₜ), in absolute coordinates, and an `ILQRInfo`.
    """
    x0, start, (horizon, m) = _checked_guess(checked_state(x0), guess, states)
    dtype, u = x0.dtype, jax.ShapeDtypeStruct((m,), x0.dtype)
    given = {
        "inequality": inequality,
        "equality": equality,
        "final_inequality": final_inequality,
        "final_equality": final_equality,
    }
    rules = {k: _traced_rows(k, rule, x0, u) for k, rule in given.items() if rule is not None}
    task = Task(
        Traced.of("step", step, x0.shape, x0, u, STEP_INDEX).for_solver("step"),
        *traced_costs(cost, final_cost, x0, u),
        x0,
        checked_limits(limits, horizon, m, dtype),
        {kind: rule for kind, rule in rules.items() if rule.shape != (0,)},
    )
    cold = isinstance(temperature, (int, float)) and temperature == 0
    tolerance = max(1e-9, 2 * epsilon(x0)) if tolerance is None else tolerance
    settings = Settings(
        checked_scalar("max_iterations", max_iterations, jnp.int32),
        checked_scalar("tolerance", tolerance, dtype),
    )
    heat = None if cold else checked_scalar("temperature", temperature, dtype)
    inputs = Inputs(task, start, heat, _checked_risk(noise, risk, horizon, x0), settings)
    wanted = max_iterations if isinstance(max_iterations, int) else 0
    entries = 1 + min(max(wanted, _ITERATIONS), _LONGEST_HISTORY)
    return solve(inputs, newton=bool(second_order), entries=entries)


def _checked_guess(
    x0: Array, guess: Any, states: Any
) -> tuple[Array, Guess | WarmStart, tuple[int, ...]]:
    """x0 and the guess in one dtype, and (T, m)."""
    n = len(x0)
    if isinstance(guess, WarmStart):
        if states is not None:
            raise ValueError("A warm start has its own states. Pass states= with actions instead.")
        mend = f"x0 has {n} entries. For a batch, use vmap."
        require_shape("guess.K", guess.K, (*guess.actions.shape[-2:], n), mend)
        return cast(x0, guess.K.dtype), guess, guess.actions.shape
    if isinstance(guess, LinearGaussian):
        x0, K, k = as_floats(x0, *jax.tree.leaves(guess.checked("guess"))[:2])
    else:
        (x0, k), K = as_floats(x0, guess), None
    require_sizes(guess=k)
    if k.ndim != 2 or 0 in k.shape:
        name = "guess" if K is None else "guess.k"
        raise shape_error(name, k.shape, "(T, m)", "Start from jnp.zeros((T, m)).")
    K = jnp.zeros((*k.shape, n), k.dtype) if K is None else K
    require_shape("guess.K", K, (*k.shape, n), f"x0 has {n} entries.")
    if states is not None:
        states = cast(states, k.dtype)
        require_shape("states", states, (len(k) + 1, n), "It has the start and the last state too.")
    return x0, Guess(K, k, states), k.shape


def _traced_rows(kind: str, rule: Callable[..., Array], x: Any, u: Any) -> Traced:
    arguments = (x,) if kind in FINAL_KINDS else (x, u, STEP_INDEX)
    traced = Traced.of(kind, rule, None, *arguments).for_solver(kind)
    if len(traced.shape) != 1:
        mend = "Return a vector: use value[None] for one row, or ravel() for a matrix."
        raise shape_error(f"{kind}(...)", traced.shape, "(rows,)", mend)
    if jnp.issubdtype(traced.result_dtype, jnp.bool):
        raise ValueError(f"`{kind}` returns booleans. For a <= b or a == b, return a - b.")
    return traced


def _checked_risk(noise: Any, risk: Any, horizon: int, x0: Array) -> tuple[Array, Array] | None:
    if noise is None and risk is None:
        return None
    if noise is None or risk is None:
        raise ValueError("Pass both `noise`, a covariance, and `risk`, a probability, or neither.")
    noise, shape = cast(noise, x0.dtype), (len(x0), len(x0))
    if noise.shape != (horizon, *shape):
        require_shape("noise", noise, shape, "For independent noise, use jnp.diag(deviations**2).")
    return noise, checked_scalar("risk", risk, x0.dtype)
