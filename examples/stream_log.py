"""Fit a memory-mapped log chunk by chunk, in constant memory."""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
from tqdm import trange

import jaxpolicy as jp

CHUNK = 10_000


@jax.jit
def absorb(summary, x, u, memory):
    older = summary.with_count(memory * summary.count)  # this line is all that forgetting takes
    return older.merge(jp.moments(x, u))


def fit_log(path, states, memory=1.0):
    log = np.load(path, mmap_mode="r")
    summary = jp.moments(log[:0, :states], log[:0, states:])
    for start in trange(0, len(log), CHUNK):
        rows = log[start : start + CHUNK]
        summary = jax.block_until_ready(absorb(summary, rows[:, :states], rows[:, states:], memory))
    policy, info = jp.fit_moments(summary)
    info.check()
    print(f"K = {policy.K}\n  ± {jp.standard_errors(summary)[0]}")
    return policy


def write_demo_log(path, rows=2_000_000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    np.save(path, np.column_stack([x, x @ [1, -2, 0.5] + rng.normal(size=rows)]).astype(np.float32))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="an .npy file of rows (x, u); by default a demo")
    parser.add_argument("--states", type=int, default=3, help="how many columns are x")
    parser.add_argument("--memory", type=float, default=1.0, help="weight kept after each chunk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.path or write_demo_log(Path(folder) / "log.npy")
        fit_log(path, options.states, options.memory)
