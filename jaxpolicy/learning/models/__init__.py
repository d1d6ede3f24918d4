"""What a learner fits to its rollouts."""
