"""Dictionary encoding of text cells, so that each distinct id or code is cleaned once and events carry integers."""

import polars as pl

_NUMBER = " number"  # no column of a user's table starts with a space


class DictionaryEncoder:
    """Numbers the distinct combinations of some columns, in the order in which they are first met."""

    def __init__(self, columns: list[str]) -> None:
        self.entries = pl.DataFrame(schema=dict.fromkeys(columns, pl.String))  # number n stands for row n

    def __len__(self) -> int:
        return self.entries.height

    def encode(self, batch: pl.DataFrame) -> pl.Series:
        """Return the number of each row of a batch, adding the combinations that are new."""
        columns = self.entries.columns
        batch = batch.select(pl.col(columns).cast(pl.String))
        distinct = batch.unique(maintain_order=True)
        new = distinct.join(self.entries, on=columns, how="anti", nulls_equal=True, maintain_order="left")
        if new.height:
            # The trip through Arrow copies the text, which would otherwise keep its whole batch alive.
            self.entries = pl.concat([self.entries, pl.DataFrame(new.to_arrow())], rechunk=True)
        numbered = self.entries.with_row_index(_NUMBER)
        return batch.join(numbered, on=columns, how="left", nulls_equal=True, maintain_order="left")[_NUMBER]
