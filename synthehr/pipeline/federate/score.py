"""`federate score`: give patients their risk under a trained outcome model."""

from pathlib import Path

import polars as pl
from scipy.special import expit

from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.federate.outcome.examples import build_examples
from synthehr.federate.outcome.plan import load_classifier
from synthehr.predict.estimates import RISK
from synthehr.predict.output import evaluation_table, write_owner_only


def score_outcomes(model: str | Path, data: str | Path, out: str | Path) -> pl.DataFrame:
    """Write and return the risk at each of the task's prediction times. The file has meds-evaluation's schema."""
    plan, classifier = load_classifier(Path(model))
    out = Path(out)
    if out.suffix != ".parquet" or out.resolve().is_relative_to(Path(data).resolve()):
        raise InputError("--out must be a .parquet file outside the --data folder.")
    examples = build_examples(open_cohort(data), plan.tokenizer, plan.task, keep_unlabelled=True)
    risks = pl.Series(RISK, expit(classifier.logits(examples)), pl.Float32)
    table = examples.table.drop("person", "split").with_columns(risks)
    write_owner_only(evaluation_table(table, plan.task), out)
    return table
