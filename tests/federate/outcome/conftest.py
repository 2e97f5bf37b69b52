import polars as pl
import pytest

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort
from synthehr.federate.outcome.examples import build_examples
from synthehr.federate.outcome.plan import FederatedPlan, Federation
from synthehr.predict.task import load_task
from synthehr.timeline.fit import fit_tokenizer


@pytest.fixture(scope="session")
def shared_tokenizer(hospital):
    return fit_tokenizer(open_cohort(hospital).split("train"), load_profile())


@pytest.fixture(scope="session")
def visits(hospital, shared_tokenizer):
    """Whether an emergency visit ends in admission. Many people have several."""
    return build_examples(open_cohort(hospital), shared_tokenizer, load_task("ed-admission"))


@pytest.fixture(scope="session")
def plan_for(shared_tokenizer):
    """Make a plan for the task of `visits`, from a number of sites and the options of `Federation`."""
    return lambda sites, **options: FederatedPlan(
        load_task("ed-admission"), Federation(**options), sites, shared_tokenizer
    )


@pytest.fixture(scope="session")
def split_visits(visits):
    """Split the training visits between sites, in these proportions."""

    def split(*shares):
        remainder = pl.col("person") % sum(shares)
        ends = [sum(shares[:site]) for site in range(len(shares) + 1)]
        return [visits.split("train").where(remainder.is_between(*ends[i : i + 2], "left")) for i in range(len(shares))]

    return split
