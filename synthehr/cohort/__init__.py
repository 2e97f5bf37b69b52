"""MEDS cohorts: read, validate, group into people, split, screen for identifiers, write and simulate."""
