"""Quadratic costs over a horizon."""

from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.foundations.checks import as_floats, require_trailing, shape_error
from jaxpolicy.foundations.linalg import fenced_sum, matmul, matvec, symmetrize
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import describe

# The axes of each stage term, after its optional time axis.
_STAGE_AXES = {"Q": "nn", "R": "mm", "S": "nm", "q": "n", "r": "m", "constant": ""}
_FINAL_AXES = {"Q_final": "nn", "q_final": "n", "constant_final": ""}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QuadraticCost:
    """Σₜ (½ xᵀQx + ½ uᵀRu + xᵀSu + qᵀx + rᵀu + constant), plus a final cost of the last state.

    The final cost is ½ xᵀQ_final x + q_finalᵀx + constant_final. Each of the stage terms `Q[n, n]`,
    `R[m, m]`, `S[n, m]`, `q[n]`, `r[m]` and `constant` may have a leading time axis. `None` is 0.
    """

    Q: Float[Array, "*T n n"]
    R: Float[Array, "*T m m"]
    Q_final: Float[Array, "n n"]
    S: Any = None
    q: Any = None
    r: Any = None
    q_final: Any = None
    constant: Any = None
    constant_final: Any = None

    @classmethod
    def tracking(
        cls, goal: ArrayLike, Q: ArrayLike, R: ArrayLike, Q_final: ArrayLike
    ) -> "QuadraticCost":
        """Σₜ (½ eᵀQe + ½ uᵀRu) + ½ eᵀQ_final e, with e = x − goal.

        `goal[n]` is a point, and `goal[T+1, n]` a path whose last row is the final state's.
        """
        goal, Q, R, Q_final = as_floats(goal, Q, R, Q_final)
        horizon = cls(Q, R, Q_final).horizon
        n = Q.shape[-1]
        if goal.shape != (n,) and goal.shape != ((horizon or goal.size // n - 1) + 1, n):
            needed = f"({n},) or ({'T+1' if horizon is None else horizon + 1}, {n})"
            raise shape_error("goal", goal.shape, needed, "A path includes the final state.")
        stage, final = (goal, goal) if goal.ndim == 1 else (goal[:-1], goal[-1])
        q, q_final = -matvec(symmetrize(Q), stage), -matvec(symmetrize(Q_final), final)
        constant, constant_final = -0.5 * _dot(q, stage), -0.5 * _dot(q_final, final)
        return cls(Q, R, Q_final, None, q, None, q_final, constant, constant_final)

    @classmethod
    def near(cls, policy: LinearGaussian, weight: ArrayLike) -> "QuadraticCost":
        """Σₜ ½ weight |u − K x − k|², which keeps a solver near the policy's mean action.

        `weight` is a number, one per step `[T]`, or a matrix `[m, m]` or `[T, m, m]`.
        """
        policy = policy.checked()
        K, k, R = as_floats(policy.K, policy.k, weight)
        m, n = K.shape[-2:]
        R = R[..., None, None] * jnp.eye(m, dtype=R.dtype) if R.ndim < 2 else R
        require_trailing("weight", R, (m, m), "Or pass a number, or one number per step.")
        R = symmetrize(R)
        S, r = -matmul(K.mT, R), -matvec(R, k)
        Q_final = jnp.zeros((n, n), K.dtype)
        return cls(-matmul(S, K), R, Q_final, S, -matvec(S, k), r, constant=-0.5 * _dot(r, k))

    @property
    def horizon(self) -> int | None:
        """The length of the time axis, or `None` if no term has one."""
        return self.checked()._horizon()

    def checked(self) -> "QuadraticCost":
        """The same cost with every term a float array, or a `ValueError`."""
        given = {name: term for name, term in vars(self).items() if term is not None}
        terms = dict(zip(given, as_floats(*given.values()), strict=True))
        for name in ("Q", "R"):
            if terms[name].ndim < 2:
                raise shape_error(name, terms[name].shape, "a matrix", "Use jnp.diag(weights).")
        sizes = {"n": terms["Q"].shape[-1], "m": terms["R"].shape[-1]}
        for name, axes in (_STAGE_AXES | _FINAL_AXES).items():
            shape = tuple(sizes[axis] for axis in axes)
            if name not in terms:
                terms[name] = jnp.zeros(shape, terms["Q"].dtype)
            found, timed = terms[name].shape, name in _STAGE_AXES
            if found != shape and not (timed and found[1:] == shape):
                needed = f"{shape}{', with or without a leading time axis' if timed else ''}"
                mend = f"Q and R give n = {sizes['n']} and m = {sizes['m']}. For a batch, use vmap."
                raise shape_error(name, found, needed, mend)
        cost = QuadraticCost(**terms)
        cost._horizon()
        return cost

    def total(self, states: ArrayLike, actions: ArrayLike) -> Float[Array, "..."]:
        """The cost of `states[..., T+1, n]` and `actions[..., T, m]`."""
        cost = self.checked()
        states, actions = as_floats(states, actions)
        n, m = cost.S.shape[-2:]
        horizon = cost._horizon() or (actions.shape[-2] if actions.ndim > 1 else 1)
        require_trailing("actions", actions, (horizon, m), "Time comes before the coordinates.")
        require_trailing("states", states, (horizon + 1, n), "Include the final state.")
        return _total(cost, states, actions)

    def __add__(self, other: "QuadraticCost") -> "QuadraticCost":
        if not isinstance(other, QuadraticCost):
            return NotImplemented
        a, b = self.checked(), other.checked()
        if a.S.shape[-2:] != b.S.shape[-2:] or len({a._horizon(), b._horizon()} - {None}) > 1:
            raise ValueError(
                f"Costs must agree to be added: one has (n, m) = {a.S.shape[-2:]} and horizon "
                f"{a._horizon()}, the other {b.S.shape[-2:]} and {b._horizon()}."
            )
        return jax.tree.map(jnp.add, a, b)

    def __repr__(self) -> str:
        terms = [(field.name, getattr(self, field.name)) for field in fields(self)]
        shown = [f"{name}={describe(term)}" for name, term in terms if term is not None]
        return f"QuadraticCost({', '.join(shown)})"

    def _horizon(self) -> int | None:
        terms = {name: getattr(self, name) for name in _STAGE_AXES}
        timed = {name: t.shape for name, t in terms.items() if t.ndim > len(_STAGE_AXES[name])}
        horizons = {shape[0] for shape in timed.values()}
        if len(horizons) > 1:
            raise ValueError(f"The cost's terms need one horizon, but have the shapes {timed}.")
        return horizons.pop() if horizons else None


def _dot(a: Array, b: Array) -> Array:
    return fenced_sum(a * b)


@jax.jit
def _total(cost: QuadraticCost, states: Array, u: Array) -> Array:
    x, last = states[..., :-1, :], states[..., -1, :]
    of_state = _dot(x, 0.5 * matvec(cost.Q, x) + matvec(cost.S, u) + cost.q)
    of_action = _dot(u, 0.5 * matvec(cost.R, u) + cost.r)
    final = _dot(last, 0.5 * matvec(cost.Q_final, last) + cost.q_final) + cost.constant_final
    return jnp.sum(of_state + of_action + cost.constant, axis=-1) + final
