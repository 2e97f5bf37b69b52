"""Sample timelines from a generator."""
