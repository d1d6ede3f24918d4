"""Checking that the parts of a control problem describe the same system and horizon."""

from typing import Any

import jax

from jaxpolicy.foundations.checks import (
    common_horizon,
    float_dtype,
    require_shape,
    require_type,
    shape_error,
)
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian


def checked_problem(horizon: int | None = None, **parts: Any) -> tuple[int, list[Any]]:
    """The horizon, and the parts in the order given, all of one dtype.

    `dynamics` is required. `cost` is a `QuadraticCost`, `start` a `Gaussian`, and any other name
    a policy.
    """
    for name, part in parts.items():
        kind = {"cost": QuadraticCost, "start": Gaussian}.get(name, LinearGaussian)
        require_type(name, part, kind)
        parts[name] = part.checked() if isinstance(part, QuadraticCost) else part.checked(name)
    gain = parts["dynamics"].K
    n, m = gain.shape[-2], gain.shape[-1] - gain.shape[-2]
    if min(n, m) < 1:
        mend = "Dynamics map the concatenation (x, u) to the next state: see linear_dynamics."
        raise shape_error("dynamics.K", gain.shape, "(T, n, n + m)", mend)
    sizes = f"The dynamics have n = {n} and m = {m}. For a batch of problems, use vmap."
    horizons = {"horizon": horizon}
    for name, part in parts.items():
        if name == "start":
            require_shape("start.mean", part.mean, (n,), sizes)
        elif name == "cost":
            Q, R = part.expansion[:2]
            require_shape("cost.Q", Q, (*Q.shape[:-2], n, n), sizes)
            require_shape("cost.R", R, (*R.shape[:-2], m, m), sizes)
            horizons[name] = part.horizon
        else:
            shape = (n, n + m) if name == "dynamics" else (m, n)
            require_shape(f"{name}.K", part.K, (*part.K.shape[:-2][-1:], *shape), sizes)
            horizons[name] = len(part.K) if part.K.ndim == 3 else None
    dtype = float_dtype(*jax.tree.leaves(parts))
    cast = jax.tree.map(lambda a: a if a.dtype == dtype else a.astype(dtype), list(parts.values()))
    return common_horizon(**horizons), cast
