"""`ilqr` under constraints, beside IPOPT and Fatrop. It needs the shared reference folder."""

import statistics
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from timing import compiled, duration, progress, race, table

import jaxpolicy as jp

REFERENCE = Path(__file__).parents[2] / "shared/reference"
KINDS = "inequality", "equality", "final_inequality", "final_equality"
SEEDS = range(100, 105)
TIMED = 2  # instances of each problem. Under `jit`, each is a program of its own to compile.


def ours(problem):
    """A function from the start state to the policy and its info."""

    def vector(function):
        return lambda *args: jnp.stack(function(*args, jnp))

    options = {kind: vector(getattr(problem, kind)) for kind in KINDS if getattr(problem, kind)}
    options["states"] = problem.state_guess() if problem.waypoints else None
    costs = partial(problem.cost, xp=jnp), partial(problem.final_cost, xp=jnp)
    guess = np.tile(np.array(problem.guess, float), (problem.horizon, 1))
    return partial(
        jp.ilqr, vector(problem.step), *costs, guess=guess, limits=problem.limits, **options
    )


def replayed(problem, policy):
    """The worst violation of the policy's own rollout in float64, for states of size 1."""
    x, rows = np.array(problem.start, float), [0.0]

    def note(kind, *arguments):
        values = getattr(problem, kind)(*arguments, np) if getattr(problem, kind) else []
        rows.extend(values if "inequality" in kind else np.abs(values))

    for t, (K, k) in enumerate(zip(np.float64(policy.K), np.float64(policy.k), strict=True)):
        u = np.clip(K @ x + k, *(problem.limits or (-np.inf, np.inf)))
        note("inequality", x, u, t), note("equality", x, u, t)
        x = np.array(problem.step(x, u, t, np))
    note("final_inequality", x), note("final_equality", x)
    return np.max(rows) / max(1, np.abs(problem.start).max())


def solved(problem, x64):
    with jax.enable_x64(x64):
        policy, info = ours(problem)(jnp.array(problem.start, float))
    return bool(info.ok) and replayed(problem, policy) < (1e-6 if x64 else 1e-3), info


def family(name, make):
    from casadi_peer import solver

    counts, costs, iterations, fatrop_solves = np.zeros(4, int), [], [], []
    for seed in SEEDS:
        problem = make(np.random.default_rng(seed))
        peers = [solver(problem, peer) for peer in ("ipopt", "fatrop")]
        (ok, info), answers = solved(problem, True), [peer() for peer in peers]
        counts += [ok, solved(problem, False)[0], *(answer.succeeded for answer in answers)]
        if ok and answers[1].succeeded:
            best = min(answer.cost for answer in answers if answer.succeeded)
            costs.append(1 + (float(info.cost) - best) / abs(best))
            iterations.append((info.iterations, answers[1].iterations))
            fatrop_solves.append((problem, peers[1]))
    solved_by = " / ".join(map(str, counts))
    if not costs:  # there is nothing to compare
        return progress([name, solved_by, *[""] * 5]), counts, [], []
    times = []
    with jax.enable_x64(True):
        for problem, fatrop in fatrop_solves[:TIMED]:
            x0 = jnp.array(problem.start, float)
            solve, seconds = compiled(ours(problem), x0)
            own = race({0: partial(solve, x0)}, rounds=3)[0]
            times.append((own, statistics.median(fatrop().seconds for _ in range(3)), seconds))
    ratios, (own, _, seconds) = [b / a for a, b, _ in times], np.median(times, 0)
    cells = [
        solved_by,
        f"{statistics.geometric_mean(costs):.2f}",
        "{:.0f} / {:.0f}".format(*np.median(iterations, 0)),
        duration(own),
        f"**{statistics.geometric_mean(ratios):.1f}×**",
        f"{seconds:.1f} s",
    ]
    return progress([name, *cells]), counts, costs, ratios


def constraints():
    (REFERENCE / "constrained.py").stat()
    sys.path.append(str(REFERENCE))
    from constrained import PROBLEMS
    from problems import MORE

    rows, counts, *rest = zip(*(family(*item) for item in (PROBLEMS | MORE).items()), strict=True)
    costs, ratios = (sum(parts, []) for parts in rest)
    summary = (
        "Of {} instances, `ilqr` solves {} in float64 and {} in float32, IPOPT {} and Fatrop {}. "
        "As geometric means, it is {:.1f}× as fast as Fatrop, at {:.2f} times the peers' best cost."
    ).format(len(rows) * len(SEEDS), *sum(counts), *map(statistics.geometric_mean, (ratios, costs)))
    header = ["Problem", "Solved", "Cost", "Iterations", "Time", "Beside Fatrop", "Compile"]
    return ratios, f"{summary}\n\n{table(header, rows)}"
