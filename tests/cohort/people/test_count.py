import polars as pl

from synthehr.cohort.people.count import count_people


def test_a_person_counts_once_for_a_key_however_many_rows_they_have():
    rows = [("A", 1, None), ("A", 1, 5.0), ("A", 1, 6.0), ("A", 2, None), ("B", 2, None)]
    table = pl.DataFrame(rows, ["code", "person", "value"], orient="row")
    counts = count_people(table, "code", measured=pl.col("value").is_not_null())
    assert counts.sort("code").to_dicts() == [
        {"code": "A", "people": 2, "measured": 1},
        {"code": "B", "people": 1, "measured": 0},
    ]
