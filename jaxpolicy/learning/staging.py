"""Control flow that stays in Python unless it is traced.

A plain update then compiles only the stages that it reaches, and each of them once, however many
planners call it. Under `jit` the same code is one program.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.foundations.checks import is_traced

T = TypeVar("T")


def branch(condition: Array, chosen: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """As `lax.cond`."""
    if is_traced(condition):
        return lax.cond(condition, chosen, otherwise)
    return chosen() if condition else otherwise()


def loop(count: int, body: Callable[[Any, T], T], carry: T) -> T:
    """As `lax.fori_loop` from 0."""
    if is_traced(carry):
        return lax.fori_loop(0, count, body, carry)
    for index in range(count):
        carry = body(index, carry)
    return carry


def each(function: Callable[[Any], T], items: Any, together: bool = False) -> T:
    """As `lax.map`, or as `vmap` if the items are to run `together`."""
    if is_traced(items):
        return jax.vmap(function)(items) if together else lax.map(function, items)
    return stacked([function(item) for item in _unstacked(items)])


@jax.jit
def stacked(items: list[T]) -> T:
    """Pytrees as one, with a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)


@jax.jit
def _unstacked(items: T) -> list[T]:
    leaves, structure = jax.tree.flatten(items)
    return [structure.unflatten(parts) for parts in zip(*leaves, strict=True)]
