"""Decide whether a cohort may be released.

`checklist` lists the checks and says how to add one. Each check reads the `Evidence`, which computes what several
checks share, and returns verdicts under a `Policy`. `attempts` runs the checks and records the attempt, `summary` makes
the report, and `release` publishes a cohort that passed.

*Members* are the real people whom the generator was trained on, and *non-members* those who were held out.
"""
