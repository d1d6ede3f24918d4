"""From models and costs to controllers."""
