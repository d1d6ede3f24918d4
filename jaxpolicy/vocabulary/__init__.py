"""The types that fits and solvers share."""
