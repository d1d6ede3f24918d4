"""The solvers beside their peers, in float64, each pair stopping at the same accuracy."""

import bisect
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from tasks import arm
from timing import compiled, duration, fastest, on_one_thread, progress, table

import jaxpolicy as jp

LQR_SIZES = [  # horizon, states, actions, batch
    (20, 2, 1, 1),
    (1000, 4, 1, 1),
    (100, 12, 4, 1),
    (200, 14, 7, 1),
    (100, 24, 6, 1),
    (100, 40, 10, 1),
    (100, 4, 2, 32),
    (100, 12, 4, 32),
    (50, 40, 10, 32),
    (50, 2, 1, 256),
    (50, 14, 7, 256),
]
ILQR_SIZES = [  # horizon, pendulums, batch
    (20, 1, 1),
    (1000, 1, 1),
    (100, 6, 1),
    (50, 20, 1),
    (60, 1, 32),
    (50, 6, 32),
    (40, 2, 256),
]
ARM_SIZES = [(2, 1), (4, 1), (7, 1), (3, 16), (6, 16)]  # links, batch

# Each solver's tolerance means something else, so each gets the loosest of these that brings its
# cost within GAP of the optimum, as a share of the optimum.
GAP, TOLERANCES = 1e-8, np.logspace(2, -14, 129).tolist()
MAX_ITERATIONS = 500


def random_problem(horizon, n, m, batch=()):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.array(rng.normal(size=(*batch, horizon, *shape)))

    A, B, c = np.eye(n) + 0.1 * normal(n, n) / n**0.5, 0.1 * normal(n, m), 0.1 * normal(n)
    Q, R = np.eye(n) * (1 + normal(1, 1) ** 2), np.eye(m) * (1 + normal(1, 1) ** 2)
    cost = jp.QuadraticCost(Q, R, Q[..., 0, :, :], q=normal(n), r=normal(m))
    return jp.linear_dynamics(A, B, c), cost


def scan_lqr(dynamics, cost):
    """What one would write: a scan with `cho_solve`."""
    n = len(cost.Q_final)

    def step(value, inputs):
        (P, p), (A, B, c, Q, R, q, r) = value, inputs
        PA, slope = P @ A, p + P @ c
        factor, Qux = jax.scipy.linalg.cho_factor(R + B.T @ P @ B), B.T @ PA
        K, k = (-jax.scipy.linalg.cho_solve(factor, right) for right in (Qux, r + B.T @ slope))
        P = Q + A.T @ PA + Qux.T @ K
        return ((P + P.T) / 2, q + A.T @ slope + Qux.T @ k), (K, k)

    inputs = dynamics.K[..., :n], dynamics.K[..., n:], dynamics.k, cost.Q, cost.R, cost.q, cost.r
    return jax.lax.scan(step, (cost.Q_final, jnp.zeros(n)), inputs, reverse=True)[1]


def batched_ways(solver, batch):
    """The ways to run a peer on a batch. Under `vmap`, every problem waits for the slowest."""
    if batch == 1:
        return [solver]
    return [jax.vmap(solver), lambda *args: jax.lax.map(lambda one: solver(*one), args)]


def result(label, ours, theirs, *cells):
    """The ratio of two times, and their row."""
    ratio = theirs / ours
    return ratio, progress([label, duration(ours), duration(theirs), f"{ratio:.1f}×", *cells])


def summary(header, results, parts=None):
    ratios, rows = zip(*results, strict=True)
    means = " and ".join(
        f"{statistics.geometric_mean(ratios[part]):.1f}×{name}"
        for name, part in (parts or {"": slice(None)}).items()
    )
    return ratios, f"Geometric mean {means}, least {min(ratios):.1f}×.\n\n{table(header, rows)}"


def lqr():
    def ours(dynamics, cost):
        policy, _ = jp.lqr(dynamics, cost)
        return policy.K, policy.k

    results = []
    for *size, batch in LQR_SIZES:
        problem = random_problem(*size, (batch,) * (batch > 1))
        ways = [jax.vmap(ours) if batch > 1 else ours, *batched_ways(scan_lqr, batch)]
        solvers, seconds = zip(*(compiled(way, *problem) for way in ways), strict=True)
        for peer in solvers[1:]:
            for a, b in zip(solvers[0](*problem), peer(*problem), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8, equal_nan=False)
        *times, best = fastest(partial(solver, *problem) for solver in solvers)
        compile_times = f"{seconds[0]:.1f} s / {seconds[best]:.1f} s"
        results.append(result(str((*size, batch))[1:-1], *times, compile_times))
    return summary(["T, n, m, batch", "jaxpolicy", "Scan", "Ratio", "Compile"], results)


def stopped_alike(solve, optimum):
    """The call that stops soonest within GAP of the optimum, and its cost gap and iterations.

    `solve(tolerance)` gives the cost, the iterations and whether it converged, for each problem.
    """

    def gap(tolerance):
        return np.max(np.abs(solve(tolerance)[0] / optimum - 1))

    index = bisect.bisect_left(TOLERANCES, True, key=lambda tolerance: gap(tolerance) <= GAP)
    assert index < len(TOLERANCES), "The solvers do not reach the same optimum."
    tolerance = TOLERANCES[index]
    _, iterations, converged = solve(tolerance)
    assert np.all(converged), "A solver ran out of iterations instead of stopping."
    assert gap(tolerance) <= GAP
    return partial(solve, tolerance), gap(tolerance), np.mean(iterations)


def versus(label, solvers, seconds):
    """One row: the first solver beside the fastest of the others, all stopped alike."""
    optimum, _, converged = solvers[0](TOLERANCES[-1])
    assert np.all(converged)
    stopped = [stopped_alike(solve, np.asarray(optimum)) for solve in solvers]
    calls, gaps, iterations = zip(*stopped, strict=True)
    *times, best = fastest(calls)
    return result(
        label,
        *times,
        f"{iterations[0]:.3g} / {iterations[best]:.3g}",
        f"{gaps[0]:.1e} / {gaps[best]:.1e}",
        " / ".join(f"{seconds[i]:.1f} s" for i in (0, best) if i < len(seconds)),
    )


def pendulums(count):
    """A row of pendulums joined by springs, each with its own motor."""
    goal = jnp.concatenate([jnp.full(count, 2.0), jnp.zeros(count)])

    def step(x, u, t):
        angle, rate = x[:count], x[count:]
        rate += 0.05 * (
            u - 9.81 * jnp.sin(angle) - 0.1 * rate + jnp.sin(jnp.roll(angle, 1) - angle)
        )
        return jnp.concatenate([angle + 0.05 * rate, rate])

    def cost(x, u, t):
        return 0.5 * jnp.sum((x - goal) ** 2) + 0.01 * u @ u

    def final_cost(x):
        return 10 * jnp.sum((x - goal) ** 2)

    return step, cost, final_cost


def our_ilqr(functions, guess, x0, tolerance):
    _, info = jp.ilqr(*functions, x0, guess, max_iterations=MAX_ITERATIONS, tolerance=tolerance)
    return info.cost, info.iterations, info.ok


def diffilqrax_solution(functions, guess, x0, tolerance, limit):
    """Its cost, its cost after each iteration, and its iterations."""
    from diffilqrax import ilqr as peer
    from diffilqrax import typs

    (step, cost, final_cost), (horizon, m) = functions, guess.shape
    system = typs.System(
        lambda t, x, u, _: cost(x, u, t),
        lambda x, _: final_cost(x),
        lambda t, x, u, _: step(x, u, t),
        typs.ModelDims(n=len(x0), m=m, horizon=horizon, dt=1.0),
    )
    # Its first trial step is half of alpha_init.
    options = {"max_iter": limit, "kkt_tol": tolerance, "alpha_init": 2.0, "return_info": True}
    # Its flag for convergence costs one more backward pass, which is compiled away if unused.
    _, total, history, _, iterations = peer.ilqr_solver(
        system, typs.iLQRParams(x0, None), guess, **options
    )
    return total, history, iterations


def their_ilqr(functions, guess, x0, tolerance, limit):
    total, _, iterations = diffilqrax_solution(functions, guess, x0, tolerance, limit)
    return total, iterations, iterations < MAX_ITERATIONS


def ilqr_row(name, functions, horizon, m, x0):
    """`x0` is one start state, or a batch of them."""
    guess, batch = jnp.zeros((horizon, m)), len(x0) if x0.ndim == 2 else 1
    limit = MAX_ITERATIONS
    if horizon >= 1000:
        # diffilqrax tests the open-loop gradient, which stays huge at the optimum of a long
        # unstable problem. No tolerance stops it there, so give it just the iterations it needs.
        best, history, _ = diffilqrax_solution(functions, guess, x0, 0.0, limit)
        limit = int(np.argmax(history / best - 1 <= GAP))
    ours = partial(our_ilqr, functions, guess)
    theirs = partial(their_ilqr, functions, guess, limit=limit)
    ways = [jax.vmap(ours) if batch > 1 else ours, *batched_ways(theirs, batch)]

    def with_tolerance(way):
        return lambda x0, tolerance: way(x0, jnp.full(x0.shape[:-1], tolerance))

    solvers, seconds = zip(*(compiled(with_tolerance(way), x0, GAP) for way in ways), strict=True)
    label = f"{name}: {horizon}, {x0.shape[-1]}, {m}, {batch}"
    return versus(label, [partial(solver, x0) for solver in solvers], seconds)


SOLVER_COLUMNS = ["Ratio", "Iterations", "Cost gap", "Compile"]


def ilqr():
    results = []
    for horizon, count, batch in ILQR_SIZES:
        x0 = jnp.array(0.1 * np.random.default_rng(0).normal(size=(batch, 2 * count))).squeeze()
        results.append(ilqr_row("pendulums", pendulums(count), horizon, count, x0))
    for links, batch in ARM_SIZES:
        # With a goal this near, both solvers find the same local optimum.
        task = arm(links, np.linspace(0.4, 0.8, links).tolist(), optimum=np.nan)
        functions = task.step, task.cost, task.final_cost
        x0 = task.x0 + 0.05 * np.random.default_rng(0).normal(size=(batch, 2 * links))
        results.append(ilqr_row("arm", functions, task.horizon, links, x0.squeeze()))
    split = len(ILQR_SIZES)
    parts = {" on pendulums": slice(split), " on arms with a mass matrix": slice(split, None)}
    return summary(["T, n, m, batch", "jaxpolicy", "diffilqrax", *SOLVER_COLUMNS], results, parts)


def unicycle():
    import crocoddyl

    x0, model = np.array([-1.0, -1.0, 1.0]), crocoddyl.ActionModelUnicycle()
    problem = crocoddyl.ShootingProblem(x0, [model] * 100, model)
    problem.nthreads = 1

    def theirs(solver, guess, tolerance):
        solver.th_stop = tolerance
        converged = solver.solve(*guess)
        return solver.cost, solver.iter + 1, converged  # it counts from 0

    def step(x, u, t):
        return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])

    functions = step, lambda x, u, t: 50 * x @ x + 0.5 * u @ u, lambda x: 50 * x @ x
    start = jnp.array(x0)
    ours, seconds = compiled(partial(our_ilqr, functions, jnp.zeros((100, 2))), start, GAP)
    actions = crocoddyl.StdVec_VectorXs()
    actions.extend([np.zeros(2)] * 100)
    # Its default guess, with every state at the goal, and ours, which rolls out zero actions.
    guesses = (), (problem.rollout(actions), actions, 100, True)
    peers = [
        partial(theirs, solver(problem), guess)
        for solver in (crocoddyl.SolverDDP, crocoddyl.SolverFDDP)
        for guess in guesses
    ]
    row = versus("100, 3, 2", [partial(ours, start), *peers], [seconds])
    return summary(["T, n, m", "jaxpolicy", "Crocoddyl", *SOLVER_COLUMNS], [row])


def numpy_kl_step(previous, dynamics, cost, start, budget, eta):
    """The same mathematics as a NumPy loop, to the same 97% of the budget.

    It multiplies or divides η by 4 until the answer is bracketed, then bisects log η.
    """
    horizon, m, n = previous.K.shape
    precisions, low, high = np.linalg.inv(previous.cov), 0.0, np.inf
    for passes in range(1, 100):
        P, p, steps = cost.Q_final, np.zeros(n), []
        for t in reversed(range(horizon)):
            A, B, W, G = (
                dynamics.K[t, :, :n],
                dynamics.K[t, :, n:],
                eta * precisions[t],
                previous.K[t],
            )
            slope, pull = p + P @ dynamics.k[t], W @ previous.k[t]
            inverse, Qux = np.linalg.inv(cost.R[t] + W + B.T @ P @ B), B.T @ P @ A - W @ G
            K, k = -inverse @ Qux, -inverse @ (cost.r[t] - pull + B.T @ slope)
            P = cost.Q[t] + G.T @ W @ G + A.T @ P @ A + Qux.T @ K
            P, p = (P + P.T) / 2, cost.q[t] + G.T @ pull + A.T @ slope + Qux.T @ k
            steps.append((K, k, eta * inverse))
        mean, spread, kl = start.mean, start.cov, 0.0
        for t, (K, k, cov) in enumerate(reversed(steps)):
            change, ratio = K - previous.K[t], precisions[t] @ cov
            shift = change @ mean + k - previous.k[t]
            kl += 0.5 * (np.trace(ratio) - m - np.linalg.slogdet(ratio)[1])
            kl += 0.5 * (
                shift @ precisions[t] @ shift + np.sum(precisions[t] @ change * (change @ spread))
            )
            A, B = dynamics.K[t, :, :n], dynamics.K[t, :, n:]
            closed = A + B @ K
            mean = closed @ mean + B @ k + dynamics.k[t]
            spread = closed @ spread @ closed.T + B @ cov @ B.T + dynamics.cov[t]
        if 0.97 * budget <= kl <= budget:
            return [np.stack(part) for part in zip(*reversed(steps), strict=True)], eta, passes
        low, high = (eta, high) if kl > budget else (low, eta)
        eta = 4 * low if high == np.inf else high / 4 if low == 0 else np.sqrt(low * high)
    raise AssertionError("The bisection did not converge.")


def kl_step():
    results = []
    for horizon, n, m in [(20, 2, 1), (100, 4, 2), (100, 14, 7), (100, 40, 10)]:
        previous = jp.lqr(*random_problem(horizon, n, m), temperature=1.0)[0]
        dynamics, cost = random_problem(horizon, n, m)
        cost = jp.QuadraticCost(cost.Q, cost.R, cost.Q_final, q=-cost.q, r=-cost.r)
        start, budget = jp.Gaussian(jnp.zeros(n), jnp.eye(n)), 0.5 * horizon
        args = previous, dynamics, cost, start, budget
        # Both searches start at the previous policy's temperature.
        ours, seconds = compiled(partial(jp.kl_step, eta=1.0), *args)
        theirs = partial(numpy_kl_step, *jax.tree.map(np.asarray, args), eta=1.0)
        (policy, info), (parts, eta, passes) = ours(*args), theirs()
        shares = [
            float(jp.trajectory_kl(found, previous, dynamics, start).sum()) / budget
            for found in (policy, jp.LinearGaussian(*parts))
        ]
        assert info.ok and all(0.97 <= share <= 1 for share in shares)
        np.testing.assert_allclose(info.eta, eta, rtol=0.05)
        *times, _ = fastest([partial(ours, *args), theirs, on_one_thread(theirs)])
        cells = f"{info.iterations} / {passes}", "{:.1%} / {:.1%}".format(*shares)
        results.append(result(f"{horizon}, {n}, {m}", *times, *cells, f"{seconds:.1f} s"))
    header = ["T, n, m", "jaxpolicy", "NumPy", "Ratio", "Passes", "Budget used", "Compile"]
    return summary(header, results)
