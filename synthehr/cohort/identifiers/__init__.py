"""Find the names, dates, record numbers and ages over 89 in a cohort, and read the cohort without them.

`find` is the way in. The steps are:

1. `spelling` reads what each code and description says, by fixed patterns.
2. `summaries` reduces the data to one row for each person and series of numbers.
3. `classify` finds the series that are ages, dates or record numbers, from `person_features` and the statistics of each
   series. Under differential privacy, `dp_vote` does that from `person_features` alone.
4. `actions` turns spelling and findings into a `Screening`, which `screening` applies to a cohort.
"""
