"""Count people, the unit of privacy, where a table has several rows for a person."""

import polars as pl


def count_people(rows: pl.DataFrame, *keys: str, **subsets: pl.Expr) -> pl.DataFrame:
    """Count the distinct values of `person` for each key, such as a code, in no set order.

    The result has the keys, `people`, and a column for each of `subsets`: the people with a row that meets it.
    """
    person = pl.col("person")
    in_subsets = {name: person.filter(condition).n_unique() for name, condition in subsets.items()}
    return rows.group_by(keys).agg(people=person.n_unique(), **in_subsets)
