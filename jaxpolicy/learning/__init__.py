"""From rollouts to better controllers, built from the fits and the solvers."""
