"""Measure what real and synthetic records have in common."""
