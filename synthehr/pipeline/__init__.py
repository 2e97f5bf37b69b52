"""One function for each command: open a run, compute, and write the reports."""
