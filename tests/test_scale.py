"""Many devices, many processes, and memory."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import ROOT, assert_close, noisy_samples, random_problem, stack

import jaxpolicy as jp

COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\("


def test_samples_split_over_devices_exchange_only_summaries(rng):
    x, u = (np.float32(a) for a in noisy_samples(rng, 4000, 3, 2, (2,)))
    weights = np.float32(rng.uniform(size=(2, 4000)))
    x[0, :1000], weights[0, :1000] = np.nan, 0  # one device has nothing
    prior = jp.moments(x[1, :50], u[1, :50] + 1)

    def fits(x, u, weights, axis_name=None):
        summary = jp.moments(x, u, weights, axis_name=axis_name)
        return (
            jp.fit_affine(x, u, weights, axis_name=axis_name)[0],
            jp.fit_with_prior(x, u, prior, weights, axis_name=axis_name)[0],
            (summary.count, summary.mean, summary.cov),
        )

    mesh = jax.make_mesh((4,), ("rows",))
    split = jax.jit(
        jax.shard_map(
            lambda *a: fits(*a, "rows"), mesh=mesh, in_specs=P(None, "rows"), out_specs=P()
        )
    )
    placed = jax.device_put((x, u, weights), jax.NamedSharding(mesh, P(None, "rows")))
    assert_close(split(*placed), fits(x, u, weights), 1e-3)
    sent = re.findall(COLLECTIVE, split.lower(*placed).compile().as_text())
    sizes = [np.prod(eval(shape)) for line in sent for shape in re.findall(r"\[[\d,]*\]", line)]
    assert 0 < max(sizes) <= 4 * 2 * 5 * 5
    with jax.set_mesh(mesh):
        slope = jax.grad(lambda u: split(placed[0], u, placed[2])[0].K.sum())(placed[1])
    assert_close(slope, jax.grad(lambda u: fits(x, u, weights)[0].K.sum())(u), 1e-3)


@pytest.mark.parametrize("how", ["shard_map", "explicit", "auto"])
def test_problems_split_over_devices_need_no_communication(rng, how):
    x, u = (np.float32(a) for a in noisy_samples(rng, 20, 3, 2, (8,)))
    x[5, :, 0] = x[5, :, 1]
    arguments = x, u, *stack([random_problem(rng, 5, 3, 2) for _ in range(8)])
    prior = jp.moments(x[0], u[0])

    def solve(x, u, dynamics, cost):
        return (
            jax.vmap(jp.fit_affine)(x, u)[0],
            jp.fit_with_prior(x, u, prior)[0],
            jp.fit_moments(jp.moments(x, u))[0],
            jax.vmap(jp.lqr)(dynamics, cost)[0].K,
        )

    mesh = jax.make_mesh((4,), ("t",), (AxisType.Auto if how == "auto" else AxisType.Explicit,))
    mapped = jax.shard_map(solve, mesh=mesh, in_specs=P("t"), out_specs=P("t"))
    placed = jax.device_put(arguments, jax.NamedSharding(mesh, P("t")))
    compiled = jax.jit(mapped if how == "shard_map" else solve).lower(*placed).compile()
    assert not re.search(COLLECTIVE, compiled.as_text())
    assert_close(compiled(*placed), jax.jit(solve)(*arguments), 1e-3)


@pytest.mark.parametrize(
    ("processes", "expected"), [(1, "100000 rows on 4"), (2, "200000 rows on 2")]
)
def test_the_sharding_example(processes, expected):
    command = [sys.executable, ROOT / "examples/sharded_fit.py", "--processes", str(processes)]
    output = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    errors = re.findall(rf"{expected} devices: K is off by (\S+)", output)
    assert len(errors) == processes and all(float(error) < 2e-3 for error in errors)


@pytest.mark.parametrize("axis", [0, 1])
def test_scratch_memory(axis):
    leading = [(200, 20_000), (20_000, 200)][axis]
    x, u = (jax.ShapeDtypeStruct((*leading, size), np.float32) for size in (14, 7))
    memory = jax.jit(jax.vmap(jp.fit_affine, axis)).lower(x, u).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 1.5 * memory.argument_size_in_bytes
