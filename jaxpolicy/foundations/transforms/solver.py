"""What every solver needs to work under JAX's transformations."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.foundations.transforms.lanes import lane_count
from jaxpolicy.foundations.transforms.primitive import BatchedPrimitive


def one_by_one(
    name: str,
    solve: Callable[..., Any],
    jvp: Callable[..., Any] | None = None,
    static: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Wrap a solver so that `vmap` takes the problems in turn on a CPU, and together elsewhere.

    XLA compiles a loop over one small problem to a single fused CPU call, several times faster than
    its batched form, and no problem waits for another to converge.

    Args:
        solve: `solve(inputs, **options) -> (answer, info)`, for one problem.
        jvp: `jvp(inputs, tangents, result, **options)`, the result's tangent. By default it is
            JAX's own derivative of `solve`.
        static: The names of the options.
    """
    jitted = jax.jit(solve, static_argnames=static)

    def run(inputs: Any, on_cpu: bool, **options: Any) -> Any:
        def lane(index: Any) -> Any:
            problem = jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0], inputs)
            return jitted(problem, **options)

        lanes = jnp.arange(lane_count(inputs), dtype="uint32")
        if len(lanes) == 1:
            return jax.tree.map(lambda leaf: leaf[None], lane(0))
        return lax.map(lane, lanes) if on_cpu else jax.vmap(lane)(lanes)

    def outputs(inputs: Any, **options: Any) -> Any:
        return jitted.eval_shape(inputs, **options)

    def differentiate(inputs: Any, tangents: Any, axes: int, **options: Any) -> Any:
        def lane(inputs: Any, tangents: Any) -> Any:
            if jvp is not None:
                result = call(inputs, **options)
                return result, jvp(inputs, _if_answered(result, tangents), result, **options)
            result, linear = jax.linearize(partial(jitted, **options), inputs)
            return result, linear(_if_answered(result, tangents))

        return functools.reduce(lambda f, _: jax.vmap(f), range(axes), lane)(inputs, tangents)

    @partial(jax.jit, static_argnames=static)
    def call(inputs: Any, **options: Any) -> Any:
        return primitive(inputs, 0, **options)

    primitive = BatchedPrimitive(name, run, outputs, differentiate, shared=True)
    return call


@jax.custom_jvp
def with_value(value: Array, like: Array) -> Array:
    """`value`, with the derivatives of `like`, which is not computed unless they are."""
    return value


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[1]))


def _if_answered(result: Any, tangents: Any) -> Any:
    """Zero a failed problem's tangents, so that it sends no NaN back to what it shares."""
    answered = result[1].answered
    return jax.tree.map(
        lambda t: t if t.dtype == jax.dtypes.float0 else jnp.where(answered, t, 0), tangents
    )
