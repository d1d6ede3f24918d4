"""Each planner proposes a policy for a `Problem`."""
