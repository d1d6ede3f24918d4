"""From a noisy, delayed log of a swinging pendulum to a controller that holds it upright."""

import matplotlib.pyplot as plt
import numpy as np

import jaxpolicy as jp

SENSOR = np.array([0.02, 0.1])


def run(rng, controller, starts, steps):
    """The true states, the readings and the commands. Each command acts one step late."""
    x, waiting, log = starts, np.zeros((len(starts), 1)), []
    for _ in range(steps + 1):
        reading = x + SENSOR * rng.normal(size=x.shape)
        command = np.asarray(controller(reading, waiting))
        log.append((x, reading, command))
        rate = x[:, 1] + 0.05 * (waiting[:, 0] + 9.81 * np.sin(x[:, 0]) - 0.1 * x[:, 1])
        x, waiting = np.stack([x[:, 0] + 0.05 * rate, rate], axis=-1), command
    states, readings, commands = (np.stack(part, axis=1) for part in zip(*log, strict=True))
    return states, readings, commands[:, :-1]


def main(picture="noisy_log.png"):
    rng = np.random.default_rng(0)
    starts = 0.3 * rng.normal(size=(10, 2))  # the angle is 0 upright, so they all fall
    _, readings, actions = run(rng, lambda y, _: 3 * rng.normal(size=(10, 1)), starts, 60)

    _, info = jp.fit_smooth(readings[:, :-1], actions, readings[:, 1:], angles=(0,))
    try:
        info.check()
    except jp.StatusError as error:
        print(error)
    whole = jp.with_history(readings, actions, past_actions=int(info.hidden.delay))
    model, info = jp.fit_smooth(whole[:, :-1], actions, whole[:, 1:], angles=(0,))
    info.check()
    print("Sensor noise found:", np.sqrt(np.diag(info.sensor_cov))[:2], "true:", SENSOR)

    A, B = np.split(model.linearize(np.zeros(3), np.zeros(1)).K, [3], axis=1)
    gain, _ = jp.steady_lqr(A, B, np.diag([10.0, 1, 0]), 0.1 * np.eye(1))
    held, _, _ = run(rng, lambda y, waiting: gain.mean(np.hstack([y, waiting])), starts, 100)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.plot(readings[0, :15, 1], ".", label="readings")
    left.plot(info.states[0, :15, 1], label="estimate")
    left.set(title="The start of one logged rollout", xlabel="step", ylabel="rate (rad/s)")
    left.legend()
    right.plot(held[..., 0].T, color="C0", linewidth=0.8)
    right.set(title="Under the fitted model's LQR gain", xlabel="step", ylabel="angle (rad)")
    figure.savefig(picture)
    return np.abs(held[:, 50:, 0]).max()


if __name__ == "__main__":
    print(f"The angle stays within {main():.3f} rad.")
