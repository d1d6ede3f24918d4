"""`ilqr` where a scale vanishes, a start is degenerate, or the last call went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jaxpolicy as jp

IDLE = np.zeros((20, 1), np.float32)


def cart(x, u, t):
    return x + 0.1 * jnp.stack([x[1], u[0]])


@jax.jit
def _planned(x0, guess, force, wall):
    def rows(x, u, t):
        return jnp.where(t > 1, jnp.stack([x[1] - 0.4, -0.4 - x[1], x[0] - wall]), 0)

    costs = lambda x, u, t: x @ x + 0.1 * u @ u, lambda x: 5 * x @ x
    return jp.ilqr(cart, *costs, x0, guess, limits=(-force, force), inequality=rows)[1]


def planned(x0, guess=IDLE, force=1.0, wall=2.0):
    return _planned(np.float32(x0), guess, force, wall)


@pytest.mark.parametrize("far", [1e3, 1e6, 1e12, 1e20, 1e38])
def test_a_far_bound_is_as_good_as_none(far):
    free, bounded = (planned([-1, 0], force=bound, wall=bound) for bound in (np.inf, far))
    assert free.ok and bounded.ok
    assert_close(bounded.actions, free.actions, 1e-3)


@pytest.mark.parametrize("start", [0.0, -1e-12, -1.0])
def test_mpc_stays_ok_as_it_comes_to_rest_at_zero(start):
    x, info = np.array([start, 0]), planned([start, 0])
    for _ in range(600):
        assert info.ok
        x = cart(x, info.actions[0], 0)
        info = planned(x, info.warm_start.shifted())
    assert np.abs(x).max() < 1e-10


@pytest.mark.parametrize("reading", [[2.2, 0.3], [9, 0.3], [-0.7, 1], [-0.7, 5]])
def test_an_infeasible_reading_does_not_mislead_the_next_call(reading):
    sound = planned([-0.7, 0.3])
    wrong = planned(reading, sound.warm_start)
    again = planned([-0.7, 0.3], wrong.warm_start.shifted())
    assert wrong.status == jp.Status.INFEASIBLE and again.ok
    assert_close(again.actions, sound.actions, 1e-3)


def glide(x, u, t):
    """With `effort` over ten steps, getting to x costs |x|²."""
    return x + 0.1 * u


def effort(x, u, t):
    return 0.1 * u @ u


@pytest.mark.parametrize("depth", [0.6, 1.0, 2.0])  # at 1, the first bad pivot is exactly 0
def test_the_top_of_a_hill_is_left(depth):
    _, info = jp.ilqr(
        glide, effort, lambda x: depth * (x @ x - 1) ** 2, np.zeros(2), np.zeros((10, 2))
    )
    assert info.ok and abs(info.cost - (1 - 1 / (4 * depth))) < 1e-4


def test_a_cost_that_falls_ever_more_slowly_is_not_ok():
    """Most of its actions have no curvature, so the pass damps them."""
    costs = lambda x, u, t: 0.0, lambda x: -jnp.log(1 + x[0])
    _, info = jp.ilqr(glide, *costs, np.zeros(2), np.zeros((10, 2)))
    assert info.status == jp.Status.NOT_POSITIVE_DEFINITE


@pytest.mark.parametrize("guess", [0.0, 1e-3])
@pytest.mark.parametrize("bend", [0.6, 1.0, 5.0])
def test_a_maximum_along_a_constraint_is_left(bend, guess):
    """The vertex of y = 1 − bend x² is stationary, at a cost of 1."""
    _, info = jp.ilqr(
        glide,
        effort,
        lambda x: 0.0,
        np.zeros(2),
        np.full((10, 2), guess),
        final_equality=lambda x: x[1:] - 1 + bend * x[:1] ** 2,
    )
    assert info.ok and abs(info.cost - (1 / bend - 1 / (4 * bend**2))) < 1e-4


@pytest.mark.parametrize(
    "goal, disc, size", [((0, 0.5), 9.0, 0.0), ((3, 0), 1.5, 0.0), ((3, 0), 1.5, 1e-3)]
)
def test_a_car_at_rest_parks_or_passes_a_disc_dead_ahead(rng, goal, disc, size):
    """Neither violation has a slope that points to a way out."""
    _, info = jp.ilqr(
        lambda x, u, t: (
            x + 0.1 * jnp.stack([x[3] * jnp.cos(x[2]), x[3] * jnp.sin(x[2]), x[3] * u[1], u[0]])
        ),
        effort,
        lambda x: 0.0,
        np.zeros(4),
        size * rng.normal(size=(40, 2)),
        limits=(-3, 3),
        inequality=lambda x, u, t: 0.1 - (x[:1] - disc) ** 2 - x[1] ** 2,
        final_equality=lambda x: x - np.float32([*goal, 0, 0]),
    )
    assert info.ok and np.abs(info.states[-1] - np.array([*goal, 0, 0])).max() < 1e-3
    assert ((info.states[:, 0] - disc) ** 2 + info.states[:, 1] ** 2).min() > 0.099


def test_a_narrow_window_under_a_risk_is_infeasible_only_if_no_gains_reach_it():
    """The noise that comes too late for any action needs a width of 2 × 1.645 × √3e-6 = 0.0057."""

    def status(width):
        _, info = jp.ilqr(
            cart,
            lambda x, u, t: u @ u + (x[0] - 1) ** 2,
            lambda x: 100 * (x[0] - 1) ** 2,
            np.zeros(2),
            np.zeros((30, 1)),
            limits=(-2, 2),
            inequality=lambda x, u, t: jnp.stack([x[1] - 0.4, x[0] - 0.9]),
            final_inequality=lambda x: jnp.stack([x[0] - 0.9, 0.9 - width - x[0]]),
            noise=np.diag([1e-6, 1e-4]),
            risk=0.05,
        )
        return int(info.status)

    found = [status(float(width)) for width in np.linspace(0.006, 0.0075, 13)]
    assert found == [jp.Status.OK] * 13
    assert status(0.0055) == jp.Status.INFEASIBLE
