"""The optimal controller over an infinite horizon."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.control.backward import Recursion, backward_pass
from jaxpolicy.foundations.checks import as_floats, require_shape, shape_error
from jaxpolicy.foundations.lanes import all_finite, select
from jaxpolicy.foundations.linalg import diagonal, epsilon, inner, matmul, outer, symmetrize
from jaxpolicy.foundations.solver import one_by_one
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Info, Status, first_status

# Each doubling squares the closed loop, so this covers any pole that a float can tell from 1.
_MAX_DOUBLINGS = 64
_MAX_REFINEMENTS = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SteadyInfo(Info):
    """How `steady_lqr` went.

    Attributes:
        value: The Riccati solution X, `[n, n]`. The cost to go is ½ xᵀXx.
    """

    value: Float[Array, "n n"]

    _advice: ClassVar = {
        Status.INVALID_INPUT: "A, B, Q, R or S holds NaN or inf.",
        Status.NOT_POSITIVE_DEFINITE: (
            "no stabilising controller minimises this cost. Check that the actions reach every "
            "mode that does not decay, that Q is positive semi-definite and R positive definite. "
            "For a finite horizon, use lqr."
        ),
    }


class _System(NamedTuple):
    A: Array
    B: Array
    Q: Array
    R: Array
    S: Array


def steady_lqr(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, S: ArrayLike | None = None
) -> tuple[LinearGaussian, SteadyInfo]:
    """Minimise Σₜ ½ xᵀQx + ½ uᵀRu + xᵀSu for ever, under x' = A x + B u.

        X = Q + AᵀXA + (AᵀXB + S) K,     K = −(R + BᵀXB)⁻¹ (BᵀXA + Sᵀ)

    The shapes are `A[n, n]`, `B[n, m]`, `Q[n, n]`, `R[m, m]` and `S[n, m]`. R may be singular if
    R + BᵀXB is not. Returns the stabilising policy u = K x, and X in `info.value`.
    """
    A, B, Q, R, *cross = as_floats(A, B, Q, R, *([] if S is None else [S]))
    if B.ndim != 2:
        raise shape_error(
            "B", B.shape, "(n, m)", "For one action use B[:, None]; for a batch, vmap."
        )
    n, m = B.shape
    system = _System(A, B, Q, R, cross[0] if cross else jnp.zeros_like(B))
    for name, shape in {"A": (n, n), "Q": (n, n), "R": (m, m), "S": (n, m)}.items():
        require_shape(name, getattr(system, name), shape, f"B has shape {B.shape}.")
    return _steady_lqr(system)


def _riccati_step(system: _System, X: Array) -> Recursion:
    """One step of the backward pass from the cost to go X."""
    A, B, Q, R, S = system
    jacobian, cost = jnp.concatenate([A, B], axis=1), QuadraticCost(Q, R, X, S).checked()
    return backward_pass(jacobian, jnp.zeros_like(A[0]), cost, 1)


def _correction(system: _System, X: Array) -> tuple[Array, Array]:
    """The solution less X, and whether the closed loop is stable.

    That difference obeys a Riccati equation of its own, whose horizon each pass here doubles (the
    structure-preserving doubling algorithm). Unlike R, its R + BᵀXB can be inverted.
    """
    found = _riccati_step(system, X)
    closed = system.A + matmul(system.B, found.K[0])
    reach = matmul(system.B, jnp.linalg.solve(found.curvature[0], system.B.T))
    identity = jnp.eye(len(X), dtype=X.dtype)

    def double(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        A, G, H, count = carry
        solved = jnp.linalg.solve(identity + matmul(G, H), jnp.concatenate([A, G], axis=1))
        through_A, through_G = jnp.split(solved, 2, axis=1)
        G = symmetrize(G + inner(matmul(A, through_G), A))
        H = symmetrize(H + matmul(A.T, matmul(H, through_A)))
        return matmul(A, through_A), G, H, count + 1

    start = (closed, reach, found.values[0, :-1, :-1] - X, jnp.int32(0))
    A, _, H, _ = lax.while_loop(lambda carry: _remains(carry[0], carry[3]), double, start)
    return H, jnp.abs(A).max() <= epsilon(A)


def _remains(power: Array, count: Array) -> Array:
    return (jnp.abs(power).max() > epsilon(power)) & (count < _MAX_DOUBLINGS)


def _answer(system: _System, X: Array) -> LinearGaussian:
    found = _riccati_step(system, X)
    return LinearGaussian(found.K[0], jnp.zeros_like(found.k[0]), jnp.zeros_like(system.R))


def _solve(system: _System) -> tuple[LinearGaussian, SteadyInfo]:
    eps = epsilon(system.A)

    def refine(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        X, _, _, count = carry
        change, stable = _correction(system, X)
        size = jnp.sqrt(jnp.abs(diagonal(X + change)) + eps * jnp.abs(X + change).max())
        return (
            X + change,
            (jnp.abs(change) <= eps**0.5 * outer(size, size)).all(),
            stable,
            count + 1,
        )

    # From a positive definite start, the recursion finds the stabilising solution.
    weights = jnp.abs(diagonal(system.Q))
    least = jnp.where(weights > 0, weights, jnp.inf).min()
    start = jnp.diag(jnp.where(weights > 0, weights, jnp.where(least < jnp.inf, least, 1)))
    X, _, stable, _ = lax.while_loop(
        lambda carry: ~carry[1] & carry[2] & (carry[3] < _MAX_REFINEMENTS),
        refine,
        (start, jnp.bool(False), jnp.bool(True), jnp.int32(0)),
    )
    found = _riccati_step(system, X)
    terms = jnp.abs(X).max() + jnp.abs(system.Q).max()
    solved = (
        stable
        & found.has_minimum
        & (jnp.abs(found.values[0, :-1, :-1] - X).max() <= eps**0.4 * terms)
    )
    status = first_status(
        (~all_finite(system), Status.INVALID_INPUT), (~solved, Status.NOT_POSITIVE_DEFINITE)
    )
    policy, X = select(solved, (_answer(system, X), X), jnp.nan)
    return policy, SteadyInfo(status, X)


def _sum_of_congruences(A: Array, C: Array) -> Array:
    """Σₖ (Aᵀ)ᵏ C Aᵏ, the solution of Y − AᵀYA = C."""

    def double(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, total, count = carry
        return matmul(power, power), total + matmul(power.T, matmul(total, power)), count + 1

    return lax.while_loop(lambda carry: _remains(carry[0], carry[2]), double, (A, C, jnp.int32(0)))[
        1
    ]


def _tangent(
    system: _System, d_system: _System, result: tuple[LinearGaussian, SteadyInfo]
) -> tuple[LinearGaussian, SteadyInfo]:
    """X is a fixed point of the Riccati step, whose derivative in X is the closed loop's."""
    policy, info = result
    closed = system.A + matmul(system.B, policy.K)
    push = jax.jvp(lambda s: _riccati_step(s, info.value).values[0], (system,), (d_system,))[1]
    d_X = lax.custom_linear_solve(
        lambda Y: Y - matmul(closed.T, matmul(Y, closed)),
        push[:-1, :-1],
        lambda _, C: _sum_of_congruences(closed, C),
        lambda _, C: _sum_of_congruences(closed.T, C),
    )
    return jax.jvp(_answer, (system, info.value), (d_system, d_X))[1], SteadyInfo(info.status, d_X)


_steady_lqr = one_by_one("jaxpolicy_steady_lqr", _solve, _tangent)
