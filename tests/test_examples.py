"""Each example runs, and does what it says."""

import jax
import matplotlib
import numpy as np
import pytest
from fit_robot_logs import load, report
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


def test_obstacle_mpc(run):
    states, clearance = run("obstacle_mpc")
    assert clearance > 0 and np.abs(states[-1, :2] - np.array([4.0, 3.2])).max() < 0.15


def test_mjx_arm(run):
    states, info, slope = run("mjx_arm")
    assert info.saturated.any() and np.abs(states - info.states).max() < 0.01
    assert_close(slope, np.sum(info.actions**2), 1e-3)


def test_noisy_log(run):
    assert run("noisy_log") < 0.15


def test_tune_cost(run):
    np.testing.assert_allclose(run("tune_cost"), [4.0, 0.3], rtol=0.01)


@pytest.mark.long
def test_seed_sweep(run):
    assert (run("seed_sweep") < 0.01).all()


@pytest.mark.long
def test_neural_policy(run):
    assert (run("neural_policy") < 0.2).mean() >= 0.9


def test_reward_weighted(run):
    from reward_weighted import GOAL, in_wall

    states = run("reward_weighted")
    assert in_wall(states).any(1).mean() < 0.2
    assert np.linalg.norm(states[:, -1] - GOAL, axis=-1).mean() < 0.1


@pytest.mark.long
def test_reacher(run):
    assert run("reacher")[-1] > -2.85


def test_gym_curve(run):
    assert run("gym_curve", task="Pendulum-v1")[-1] > -135


def test_stream_log(tmp_path):
    from stream_log import fit_log, write_demo_log

    policy = fit_log(write_demo_log(tmp_path / "log.npy", 105_000), 3)
    assert_close(policy.K, np.array([[1, -2, 0.5]]), 0.01)


def test_fit_robot_logs(tmp_path, rng):
    x = rng.normal(size=(12, 31, 2))
    friction = rng.normal(size=(12, 30, 1))
    u = x[:, :-1] @ [[1.0], [2.0]] + friction + 0.1 * rng.normal(size=friction.shape)
    x[0, 20:] = np.nan
    np.savez(tmp_path / "log.npz", x=x, u=u, friction=friction)
    errors = report(*load(tmp_path / "log.npz", "x", "u", "friction"))
    assert errors["fit_policy"] < errors["fit_affine"] < 0.2 < errors["per-step mean"]
    with pytest.raises(SystemExit, match="It has x, u, friction"):
        load(tmp_path / "log.npz", "states", "u")


RAGGED = np.array([np.zeros((steps, 2)) for steps in (4, 5, 6, 7)], dtype=object)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": RAGGED}, "'x'.*different lengths, pad them with NaN"),
        ({"offset": RAGGED}, "'offset'.*pad them with NaN"),
        ({"x": np.full((4, 5, 2), "1.0")}, "'x' must hold real numbers"),
        ({"u": np.zeros((4, 5, 1), complex)}, "'u' must hold real numbers"),
        ({"u": np.zeros((4, 5, 1), "timedelta64[s]")}, "'u' must hold real numbers"),
        ({"offset": np.zeros((4, 5, 2))}, r"subtract \(4, 5, 2\) from .* \(4, 5, 1\)"),
        ({"offset": np.zeros((5, 1))}, "Cannot subtract"),
        ({"x": np.zeros((4, 5, 0))}, "'x' is empty"),
        ({"u": np.zeros((4, 5, 0))}, "'u' is empty"),
        ({"u": np.zeros((4, 0, 1))}, "'u' is empty"),
        ({"x": np.zeros((4, 5))}, "Need states"),
        ({"x": np.full((4, 5, 2), np.nan)}, "No time step is finite"),
        ({"u": np.ones((4, 5, 1)) * [[[1]], [[1]], [[1]], [[np.inf]]]}, "No time step is finite"),
    ],
)
def test_fit_robot_logs_names_what_is_wrong_with_an_array(tmp_path, arrays, message):
    sound = {"x": np.zeros((4, 5, 2)), "u": np.zeros((4, 5, 1)), "offset": np.zeros((4, 5, 1))}
    np.savez(tmp_path / "log.npz", **sound | arrays)
    with pytest.raises(SystemExit, match=message):
        report(*load(tmp_path / "log.npz", "x", "u", "offset"))


@pytest.mark.parametrize("name", ["log.npy", "log.csv", "empty.npz", "cut.npz", "missing.npz", "."])
def test_fit_robot_logs_needs_an_npz_file(tmp_path, name):
    np.save(tmp_path / "log.npy", np.zeros((4, 5, 2)))
    np.savez(tmp_path / "whole.npz", x=np.zeros((4, 5, 2)))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:200])
    (tmp_path / "log.csv").write_text("1,2,3\n")
    (tmp_path / "empty.npz").touch()
    with pytest.raises(SystemExit, match="Cannot read .* must be an .npz file"):
        load(tmp_path / name, "x", "u")


@pytest.mark.parametrize("kind", [np.uint8, np.int8, np.uint64])
def test_fit_robot_logs_subtracts_integers_without_wrapping(tmp_path, kind):
    low, high = (np.full((4, 5, 1), end, kind) for end in (np.iinfo(kind).min, 100))
    np.savez(tmp_path / "log.npz", low=low, high=high)
    x, u = load(tmp_path / "log.npz", "high", "low", "high")
    assert x.dtype == float and (x == 100).all() and (u == np.iinfo(kind).min - 100).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf])
def test_fit_robot_logs_scores_only_the_steps_present(tmp_path, rng, padding):
    x = rng.normal(size=(12, 30, 2))
    u = x @ [[1.0], [2.0]] + 0.1 * rng.normal(size=(12, 30, 1))
    offset, (gain, _) = np.zeros_like(u), jax.vmap(jp.fit_affine, in_axes=1)(x[:9], u[:9])
    misses = {"per-step mean": u[9:] - u[:9].mean(0), "fit_affine": u[9:] - gain.mean(x[9:])}
    # The held-out trials end early, each in its own way, and no fitted trial reaches step 25.
    x[9, 20:], u[9, 20:] = padding, 1e6
    u[10, 20:] = offset[10, 20:] = x[:9, 25:] = padding
    scored = np.arange(30) < np.array([[20], [20], [25]])
    np.savez(tmp_path / "log.npz", x=x, u=u, offset=offset)
    errors = report(*load(tmp_path / "log.npz", "x", "u", "offset"))
    for name, miss in misses.items():
        assert errors[name] == pytest.approx(np.sqrt(np.mean(miss[scored] ** 2)), rel=1e-4)
    assert errors["fit_policy"] < 0.2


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
    assert len(plot.gains(policy, np.inf * policy.K**2).collections[1].get_paths()) == 1
    assert curve.get_xydata().tolist() == [[5, 5], [10, 2]]
