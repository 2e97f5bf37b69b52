"""Train a run's generator."""
