"""Find the names, dates, record numbers and ages over 89 in a cohort, and read the cohort without them."""
