"""Each example runs, and does what it says."""

import matplotlib
import numpy as np
import pytest
from support import assert_close, random_policy, random_problem

import jaxpolicy as jp
from jaxpolicy import plot

matplotlib.use("Agg")


@pytest.fixture
def run(tmp_path):
    def run(name, **options):
        result = __import__(name).main(tmp_path / "picture.png", **options)
        assert (tmp_path / "picture.png").stat().st_size > 5000
        return result

    return run


def test_ilqr_loop(run):
    cost, errors = run("ilqr_loop")
    assert cost < 1.02 * 91.894 and max(errors.values()) < 0.1


def test_cartpole_mpc(run):
    states, actions = run("cartpole_mpc")
    assert np.abs(states[-50:, 1] - np.pi).max() < 0.1 and np.abs(actions).max() == 10


def test_tune_cost(run):
    np.testing.assert_allclose(run("tune_cost"), [4.0, 0.3], rtol=0.01)


def test_seed_sweep(run):
    assert (run("seed_sweep") < 0.01).all()


def test_neural_policy(run):
    assert (run("neural_policy") < 0.2).mean() >= 0.9


def test_reward_weighted(run):
    from reward_weighted import GOAL, in_wall

    states = run("reward_weighted")
    assert in_wall(states).any(1).mean() < 0.2
    assert np.linalg.norm(states[:, -1] - GOAL, axis=-1).mean() < 0.1


def test_reacher(run):
    pytest.importorskip("mujoco", reason="needs the `mujoco` extra")
    assert run("reacher")[-1] > -2.85


def test_stream_log(tmp_path):
    from stream_log import fit_log, write_demo_log

    policy = fit_log(write_demo_log(tmp_path / "log.npy", 105_000), 3)
    assert_close(policy.K, np.array([[1, -2, 0.5]]), 0.01)


def test_fit_robot_logs(tmp_path, rng):
    from fit_robot_logs import load, report

    x = rng.normal(size=(12, 31, 2))
    friction = rng.normal(size=(12, 30, 1))
    u = x[:, :-1] @ [[1.0], [2.0]] + friction + 0.1 * rng.normal(size=friction.shape)
    x[0, 20:] = np.nan
    np.savez(tmp_path / "log.npz", x=x, u=u, friction=friction)
    errors = report(*load(tmp_path / "log.npz", "x", "u", "friction"))
    assert errors["fit_policy"] < errors["fit_affine"] < 0.2 < errors["per-step mean"]
    with pytest.raises(SystemExit, match="It has x, u, friction"):
        load(tmp_path / "log.npz", "states", "u")


def test_plots_draw_the_numbers_on_the_axis_given(rng):
    policy, (dynamics, _) = random_policy(rng, 6, 3, 2), random_problem(rng, 6, 3, 2)
    joint, _ = jp.marginals(policy, dynamics, jp.Gaussian(np.zeros(3), np.eye(3)))
    _, info = jp.fit_affine(rng.normal(size=(6, 3, 3)), rng.normal(size=(6, 3, 2)))
    axes = matplotlib.pyplot.subplots(4)[1]
    gain = plot.gains(policy, abs(policy.K), output=1, ax=axes[0]).lines[2].get_ydata()
    centre = (
        plot.tube(rng.normal(size=(4, 7, 3)), joint, coordinate=2, ax=axes[1]).lines[-1].get_ydata()
    )
    assert_close((gain, centre), (policy.K[:, 1, 2], joint.mean[:, 2]), 0)
    assert plot.diagnostics(info, ax=axes[2]).lines[-1].get_label() == "UNDERDETERMINED"
    curve = plot.learning_curve([[3, 1], [5, 2], [9, 3]], rollouts=5, ax=axes[3]).lines[0]
    assert curve.get_xydata().tolist() == [[5, 5], [10, 2]]
