"""Compare ways to train an outcome model, with one cohort split into simulated sites in one process."""
