"""Who is in a cohort, which subjects are one person, and who is in which split."""
