"""The triangular root of a summary's scatter, by whichever factorisation suits its shape."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.foundations.numerics.factorisations import cholesky_qr, psd_root
from jaxpolicy.foundations.numerics.products import UNROLLED_TERMS, diagonal, matmul
from jaxpolicy.foundations.numerics.reflections import compress
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.foundations.transforms.primitive import BatchedPrimitive
from jaxpolicy.foundations.transforms.windows import cache_width, map_windows, vector_width
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian


def root_of(columns: Array, root: Array | None = None, scatter: Array | None = None) -> Array:
    """`compress`, with no derivative. `scatter` is columns columnsᵀ, if that is at hand."""
    return _compress(lax.stop_gradient((columns, root, scatter)), columns.ndim - 2)


def as_triangular(root: Array) -> Array:
    """A root of the same matrix that suits `compress`, as a singular matrix's may not."""
    misplaced = (jnp.triu(root, 1) != 0) | ((root != 0) & (diagonal(root) == 0)[..., None, :])
    pivoted = misplaced.any((-2, -1))
    return lax.cond(pivoted.any(), lambda a: select(pivoted, root_of(a), a), lambda a: a, root)


def joint_root(policy: LinearGaussian, states: Gaussian) -> Array:
    """A root of the covariance of (x, u). Factoring that would lose a policy's noise if small."""
    policy, states = lax.stop_gradient((policy, states))
    m, n = policy.K.shape[-2:]
    batch = jnp.broadcast_shapes(policy.k.shape[:-1], states.mean.shape[:-1])
    spread = jnp.broadcast_to(psd_root(states.cov), (*batch, n, n))
    noise = jnp.broadcast_to(psd_root(policy.cov), (*batch, m, m))
    coupling = matmul(policy.K, spread)
    return jnp.block([[spread, jnp.zeros_like(coupling.mT)], [coupling, noise]])


def _compress_lanes(inputs: tuple[Array, Array | None, Array | None], on_cpu: bool) -> Array:
    columns, root, scatter = inputs
    if scatter is None or columns.shape[2] <= max(UNROLLED_TERMS, columns.shape[1]):
        return map_windows(lambda a: compress(*a), (columns, root), vector_width(inputs, on_cpu))
    width = cache_width(inputs, on_cpu)
    fallback = (lambda a: compress(a[0]), max(width // 16, 1))
    return map_windows(lambda a: cholesky_qr(*a), (columns, scatter), width, *fallback)


_compress = BatchedPrimitive(
    "jaxpolicy_compress",
    run=_compress_lanes,
    outputs=lambda inputs: jax.ShapeDtypeStruct(inputs[0].shape[:1] * 2, inputs[0].dtype),
)
