"""Small-matrix kernels, batching and argument checks. Nothing here knows what a policy is."""
