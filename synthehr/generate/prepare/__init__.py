"""Prepare a run for training: its options, its copy of the real data, and its external inputs."""
