"""Train a generator with differential privacy."""
