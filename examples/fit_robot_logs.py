"""Fit one controller per time step to logged trials, and test it on trials that it has not seen."""

import argparse
import collections

import jax
import numpy as np

import jaxpolicy as jp


def load(path, states, actions, subtract=None):
    """states[N, T, n] and actions[N, T, m] from an .npz file."""
    with np.load(path) as log:
        missing = {states, actions, subtract} - {None, *log.files}
        if missing:
            raise SystemExit(
                f"{path} has no array {min(missing)!r}. It has {', '.join(log.files)}."
            )
        x, u = log[states], log[actions] - (0 if subtract is None else log[subtract])
    if x.ndim != 3 or u.ndim != 3 or x.shape[1] - u.shape[1] not in (0, 1) or len(x) != len(u):
        raise SystemExit(
            f"Need states[N, T or T+1, n] and actions[N, T, m], not {x.shape} and {u.shape}."
        )
    if len(x) < 3:
        raise SystemExit(f"Need at least three trials, to hold one out, not {len(x)}.")
    return x[:, : u.shape[1]], u


def tally(values, name=int):
    counts = collections.Counter(np.asarray(values).tolist())
    return ", ".join(f"{count} × {name(value)}" for value, count in sorted(counts.items()))


def report(x, u):
    """Print and return each fit's root mean square error on the last quarter of the trials."""
    present = np.isfinite(x).all(-1) & np.isfinite(u).all(-1)
    split = len(x) - max(len(x) // 4, 1)
    training = x[:split], u[:split], present[:split]

    def error(predicted):
        return float(np.sqrt(np.nanmean((np.asarray(predicted) - u[split:]) ** 2)))

    errors = {"per-step mean": error(np.nanmean(u[:split], axis=0))}
    print(f"{split} trials fitted, {len(x) - split} held out, {u.shape[1]} steps")
    print(f"per-step mean: held-out error {errors['per-step mean']:.4g}")
    fits = {"fit_affine": jax.vmap(jp.fit_affine, in_axes=1), "fit_policy": jp.fit_policy}
    for name, fit in fits.items():
        policy, info = fit(*training)
        errors[name] = error(policy.mean(x[split:]))
        gain = np.nanmax(abs(policy.K))
        print(f"{name}: held-out error {errors[name]:.4g}, largest gain {gain:.4g}")
        print(f"  ranks: {tally(info.rank)}")
        print(f"  statuses: {tally(info.status, lambda code: jp.Status(code).name)}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="an .npz file; steps that hold NaN are skipped")
    parser.add_argument("--states", default="states", help="the array of states [N, T, n]")
    parser.add_argument("--actions", default="torques", help="the array of actions [N, T, m]")
    parser.add_argument("--subtract", help="an array to subtract from the actions")
    jax.config.update("jax_enable_x64", True)
    report(*load(**vars(parser.parse_args())))
