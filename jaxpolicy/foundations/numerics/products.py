"""Products of small matrices over any leading axes, all in full precision.

`matmul` is the one to use, or `inner` and `gram` for a bᵀ and a aᵀ. `matvec` fuses with what is
around it. `sum_of_products` is for arrays whose last axis is the batch, and `transposed_product`
for one step of a recursion over time: on a CPU, XLA compiles a whole loop to one fused call only
if its body calls no library.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

# Without this, a GPU keeps three digits of a float32 product.
_FULL = lax.Precision.HIGHEST
# XLA's fast matrix products on the CPU start at this many rows.
FAST_PRODUCT_ROWS = 4
# Sums up to these lengths are written out: over the last axis, and over the first. That runs faster
# than a library's, but each term takes time to compile.
_SHORT_AXIS, UNROLLED_TERMS = 32, 64
# XLA hands a sum of this many products to a library, which is the faster from the second size.
_PLAIN_TERMS, _LIBRARY_TERMS = 4096, 20_000
# Between the two, a loop adds this many outer products per pass. More compiles more slowly.
_TERMS_PER_PASS = 5


def epsilon(array: Array) -> float:
    """The machine epsilon of the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


def representable(squares: Array) -> Array:
    """Whether a sum of squares is so far inside its dtype's range that a solve loses no terms."""
    least = float(jnp.finfo(squares.dtype).tiny) / epsilon(squares) ** 2
    return (squares > least) & (squares < 1 / least)


def at(array: Array, index: Array, axis: int = 0) -> Array:
    """The slice at a traced index that is not negative, which spares a loop the test for one."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def computed_once(array: Array) -> Array:
    """The array, kept in memory. Left to itself, XLA repeats cheap-looking work in each use."""
    if jax.__version_info__ >= (0, 12):
        return lax.optimization_barrier(array)

    # Earlier versions drop a barrier before they fuse on a CPU, but fuse nothing across a branch.
    def branched(array: Array) -> Array:
        return lax.cond(lax.optimization_barrier(True), lambda a: a, jnp.zeros_like, array)

    return lax.platform_dependent(array, cpu=branched, default=lax.optimization_barrier)


def matmul(a: Float[Array, "... i j"], b: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """a b."""
    if a.shape[-2] < FAST_PRODUCT_ROWS and 0 < max(b.shape[-2:]) <= _SHORT_AXIS // 2:
        return _sum_of_outers(jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-2))
    return jnp.matmul(a, b, precision=_FULL)


def inner(a: Float[Array, "... i j"], b: Float[Array, "... k j"]) -> Float[Array, "... i k"]:
    """a bᵀ."""
    if a.shape[-2] < FAST_PRODUCT_ROWS:
        return matmul(a, b.mT)
    return jnp.einsum("...ij,...kj->...ik", a, b, precision=_FULL)


@jax.custom_jvp
def gram(a: Float[Array, "... i j"]) -> Float[Array, "... i i"]:
    """a aᵀ, whose derivative takes one product instead of two."""
    return inner(a, a)


@gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = inner(tangents[0], primals[0])
    return gram(primals[0]), half + half.mT


def sum_of_products(a: Float[Array, "k ..."], b: Float[Array, "k ..."]) -> Float[Array, "..."]:
    """Σₖ aₖ bₖ, elementwise."""
    if len(a) > UNROLLED_TERMS:
        return fenced_sum(a * b, 0)
    terms = map(jnp.multiply, jnp.unstack(a), jnp.unstack(b))
    return computed_once(functools.reduce(lax.add, terms))


def transposed_product(
    a: Float[Array, "k i"], b: Float[Array, "k j"], unroll: bool = False
) -> Float[Array, "i j"]:
    """aᵀ b, in plain arithmetic up to the size where a library's speed outweighs that.

    To `unroll` a small one makes it faster at most sizes, and slower to trace and to compile.
    """

    def in_passes(a: Array, b: Array) -> Array:
        first = (len(a) - 1) % _TERMS_PER_PASS + 1
        rest = [part[first:].reshape(-1, _TERMS_PER_PASS, part.shape[1]) for part in (a, b)]
        start = _sum_of_outers(a[:first], b[:first])
        return lax.scan(lambda total, pair: (total + _sum_of_outers(*pair), None), start, rest)[0]

    terms = a.size * b.shape[1]
    if len(a) <= 2:
        return _sum_of_outers(a, b)
    if terms < _PLAIN_TERMS:
        # Before JAX 0.12 the loop is several calls in either form.
        unroll &= len(a) <= _SHORT_AXIS // 2 and jax.__version_info__ >= (0, 12)
        return _written_out(a, b) if unroll else _reduced(a, b)
    if terms < _LIBRARY_TERMS:
        return lax.platform_dependent(a, b, cpu=in_passes, default=lambda a, b: matmul(a.T, b))
    return matmul(a.T, b)


def congruence(
    a: Float[Array, "k i"], symmetric: Float[Array, "k k"], unroll: bool = False
) -> Float[Array, "i i"]:
    """aᵀ symmetric a, for one step of a recursion over time."""
    return transposed_product(transposed_product(symmetric, a, unroll), a, unroll)


def _reduced(a: Array, b: Array) -> Array:
    return fenced_sum(outer(a, b), 0)


@jax.custom_jvp
@jax.jit
def _written_out(a: Array, b: Array) -> Array:
    """XLA unrolls only a kernel's innermost loop. Here that is a row, not one entry's sum."""
    return computed_once(_sum_of_outers(jnp.unstack(a), jnp.unstack(b)))


@_written_out.defjvp
def _written_out_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    # Written out, its transpose would have a pad for each term.
    return _written_out(*primals), jax.jvp(_reduced, primals, tangents)[1]


def _sum_of_outers(a: Iterable[Array], b: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, map(outer, a, b))


def fenced_sum(a: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """A sum of broadcast products that is safe to add to.

    JAX 0.10.2 miscompiles a large one when it fuses an addition on. Rounding the sum to the
    precision that it already has stops that, and is linear, so derivative rules may use it.
    """
    total = a.sum(axis)
    if jax.__version_info__ >= (0, 12):
        return total
    return lax.reduce_precision(total, jnp.finfo(a.dtype).nexp, jnp.finfo(a.dtype).nmant)


@jax.custom_jvp
def short_sum(a: Float[Array, "... j"]) -> Float[Array, "..."]:
    """The sum over the last axis. A short one is written out, so that it fuses with its terms."""
    if not 0 < a.shape[-1] <= _SHORT_AXIS:
        return fenced_sum(a)
    return functools.reduce(lax.add, jnp.unstack(a, axis=-1))


@short_sum.defjvp
def _short_sum_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # This transposes to one broadcast, where the written-out sum would give a pad for each term.
    return short_sum(primals[0]), jax.jvp(fenced_sum, primals, tangents)[1]


def matvec(a: Float[Array, "... i j"], v: Float[Array, "... j"]) -> Float[Array, "... i"]:
    """a v, with leading axes broadcast."""
    return short_sum(a * v[..., None, :])


def outer(a: Float[Array, "... i"], b: Float[Array, "... j"]) -> Float[Array, "... i j"]:
    """a bᵀ."""
    return a[..., :, None] * b[..., None, :]


def symmetrize(a: Float[Array, "... i i"]) -> Float[Array, "... i i"]:
    """(a + aᵀ) / 2."""
    return 0.5 * (a + a.mT)


def diagonal(a: Float[Array, "... i i"]) -> Float[Array, "... i"]:
    """The diagonal, as a strided slice: XLA fuses that better than the gather of `jnp.diagonal`."""
    size = a.shape[-1]
    flat = a.reshape(*a.shape[:-2], size * size)
    return lax.slice_in_dim(flat, 0, size * size, size + 1, axis=-1)


def reciprocal_or_zero(a: Array) -> Array:
    """1 / a where a is positive and 0 elsewhere, with finite derivatives."""
    return jnp.where(a > 0, 1 / jnp.where(a > 0, a, 1), 0)


def sqrt_or_zero(a: Array) -> Array:
    """√a, with a zero derivative at 0 instead of an infinite one. Negative numbers give NaN."""
    return jnp.where(a == 0, 0, jnp.sqrt(jnp.where(a == 0, 1, a)))


def root_sum_square(a: Float[Array, "... j"]) -> Float[Array, "..."]:
    """The length of the last axis, scaled so that no square overflows or vanishes."""
    peak = jnp.abs(a).max(-1, keepdims=True)
    return peak[..., 0] * jnp.sqrt(jnp.sum((a * reciprocal_or_zero(peak)) ** 2, axis=-1))
