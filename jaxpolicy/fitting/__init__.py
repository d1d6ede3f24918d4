"""From samples to linear-Gaussian models."""
