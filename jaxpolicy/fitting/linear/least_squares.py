"""The solve behind every fit. Every array here has one axis over the problems.

Few rows are solved by reflections, and many by the normal equations. Either says whether its answer
can be trusted, and only the problems where it cannot take the SVD.
"""

from jax import Array

from jaxpolicy.fitting.linear.design import Design
from jaxpolicy.fitting.linear.normal_equations import by_normal_equations
from jaxpolicy.fitting.linear.problem import Problem, Solution
from jaxpolicy.fitting.linear.qr import by_qr, by_transposed_qr
from jaxpolicy.fitting.linear.svd import by_svd
from jaxpolicy.foundations.numerics.products import UNROLLED_TERMS
from jaxpolicy.foundations.transforms import windows
from jaxpolicy.foundations.transforms.lanes import lane_count

# Reflections take about rows · n · (n + m) steps, and the library products behind the normal
# equations a fixed time to start. Past this many steps, those are the faster.
_REFLECTION_STEPS = 8000


def solve(problem: Problem, on_cpu: bool, intercept: bool, with_inverse: bool) -> Solution:
    """Fit every problem in the batch. A field with one lane is shared by all."""
    (samples, prior, ridge), (n, m) = problem, problem.sizes
    count = 0 if samples is None else samples.x.shape[1]
    rows = count if prior is None else count + n + m + 1
    # With a prior, the normal equations would have its rows of spread to multiply too.
    cheap = prior is not None or count * n * (n + m) <= _REFLECTION_STEPS
    few = cheap and max(count + 1, n + m) <= UNROLLED_TERMS and ridge is None
    method = by_qr if few else by_normal_equations
    if ridge is None and rows - intercept < n:  # the states cannot span every direction
        few = intercept < count <= UNROLLED_TERMS and not with_inverse
        method = by_transposed_qr if few else None

    def fallback(problem: Problem) -> Solution:
        return by_svd(Design(problem, intercept, with_inverse))

    width = (windows.vector_width if few else windows.cache_width)(problem, on_cpu)
    svd_width = windows.lapack_width(rows * n * min(rows, n)) if on_cpu else width
    if method is None:
        return windows.map_windows(fallback, problem, min(svd_width, lane_count(problem)))

    def attempt(problem: Problem) -> tuple[Solution, Array]:
        solution, trusted = method(Design(problem, intercept, with_inverse))
        return solution, solution.valid & ~trusted

    return windows.map_windows(attempt, problem, width, fallback, svd_width)
