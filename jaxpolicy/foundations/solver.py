"""What every solver needs to work under JAX's transformations."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.foundations.checks import shape_error
from jaxpolicy.foundations.kernel import Kernel

# What a callable receives as t.
STEP_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Traced:
    """A caller's function as a pytree, whose leaves are the arrays that it closes over.

    As an argument of a jitted solver it causes no recompilation while the function is the same,
    and a derivative rule can reach what it closes over.
    """

    closed_over: list[Array]
    jaxpr: Any = field(metadata={"static": True})

    @classmethod
    def of(
        cls, name: str, function: Callable[..., Any], shape: tuple[int, ...] | None, *args: Any
    ) -> "Traced":
        """Trace a function of arrays like `args`, and check that it returns an array of `shape`."""
        like = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
        closed, result = jax.make_jaxpr(_cacheable(function), return_shape=True)(*like)
        if not isinstance(result, jax.ShapeDtypeStruct):
            raise ValueError(f"`{name}` must return one array, but returns {result}.")
        if shape is not None and result.shape != shape:
            mend = "It is a function of one state." if shape else "Sum it to a scalar."
            raise shape_error(f"{name}(...)", result.shape, str(shape), mend)
        return cls(list(closed.consts), closed.jaxpr)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.jaxpr.outvars[0].aval.shape

    def __call__(self, *args: Any) -> Array:
        """Evaluate, giving the result the dtype of the first floating argument."""
        dtypes = [variable.aval.dtype for variable in self.jaxpr.invars]
        arrays = [a if a.dtype == d else a.astype(d) for a, d in zip(args, dtypes, strict=True)]
        (result,) = jax.core.eval_jaxpr(self.jaxpr, self.closed_over, *arrays)
        return jnp.asarray(result, next(d for d in dtypes if jnp.issubdtype(d, jnp.floating)))


def _cacheable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in a form whose trace JAX can look up again, by a weak reference to it."""
    try:
        hash(function)
    except TypeError:  # such as a module that holds arrays
        return lambda *args: function(*args)
    return _kept_alive(function) if inspect.ismethod(function) else function


@functools.lru_cache(maxsize=32)
def _kept_alive(method: Callable[..., Any]) -> Callable[..., Any]:
    """Python makes a bound method anew at each access, and drops it after the call."""
    return method


def one_by_one(
    name: str,
    solve: Callable[..., Any],
    jvp: Callable[..., Any] | None = None,
    static: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Wrap a solver so that `vmap` takes the problems in turn on a CPU, and together elsewhere.

    XLA compiles a loop over one small problem to a single CPU kernel, several times faster than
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

        lanes = jnp.arange(max(map(len, jax.tree.leaves(inputs))), dtype="uint32")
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
        return kernel(inputs, 0, **options)

    kernel = Kernel(name, run, outputs, differentiate, shared=True)
    return call


def _if_answered(result: Any, tangents: Any) -> Any:
    """Zero a failed problem's tangents, so that it sends no NaN back to what it shares."""
    answered = result[1].answered
    return jax.tree.map(
        lambda t: t if t.dtype == jax.dtypes.float0 else jnp.where(answered, t, 0), tangents
    )
