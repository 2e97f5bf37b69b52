"""One setting decides how many people stand behind all that a tokenizer holds."""

import json
from dataclasses import replace

import polars as pl
import pytest
from pydantic import TypeAdapter

from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.messages import as_json, checksum
from synthehr.privacy.counts import GaussianMechanism, SmallCellSuppression
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site, tokenizer_id
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import Summary, summarise
from synthehr.timeline.tokenizer import load_tokenizer
from tests.timeline.sites import cohort_of, event_entry, patients, summary_counts

COMMON = {"GENDER//F", "GENDER//M", "SODIUM", "PH", "PREGNANT", "TWENTY", "SELDOM_VALUED", "HOSPITAL_DISCHARGE//HOME"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Nineteen people share a code, a code's values, a last discharge, a gap and a breach of a rule."""
    people = patients(1000)
    for person in people[:19]:
        person += [(3, "NINETEEN"), (3, "SELDOM_VALUED", 5), (3, "TWENTY"), (3, "TWENTY"), (2, "PH", 7.4)]
        person += [(24 * 400, "HOSPITAL_DISCHARGE//HOME")]
    people[19] += [(3, "TWENTY"), (3, "SELDOM_VALUED"), (3, "HOSPITAL_DISCHARGE//HOME"), (4, "HOSPITAL_DISCHARGE//ODD")]
    return cohort_of(people, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def summaries(site, tmp_path_factory):
    return {
        n: summarise(site, load_profile(), SmallCellSuppression(n), tmp_path_factory.mktemp("scratch"))
        for n in (11, 20)
    }


def assert_rests_on_twenty(tokenizer):
    assert tokenizer.min_people == 20
    assert tokenizer.codes == COMMON
    assert event_entry(tokenizer, "SELDOM_VALUED").bins is None
    assert ("ending", "HOSPITAL_DISCHARGE//HOME") not in tokenizer.index


@pytest.mark.parametrize("scheme", ["fitted", "published"])
def test_no_code_bin_or_stored_value_rests_on_fewer_people_than_asked(site, scheme):
    tokenizer = fit_tokenizer(site, load_profile(), scheme=scheme, min_people=20)
    assert_rests_on_twenty(tokenizer)
    assert not event_entry(tokenizer, "PH").twice
    events = site.frame()
    timelines = encode(events, tokenizer)
    steps = pl.DataFrame({"person": timelines.owners, "bin": timelines.steps["bin"], "gap": timelines.steps["gap"]})
    for token in ("bin", "gap"):
        assert steps.group_by(token).agg(pl.col("person").n_unique())["person"].min() >= 20
    for code in ("SODIUM", "PH") if scheme == "fitted" else ():
        holders = events.filter(code=code).group_by("numeric_value").agg(pl.col("subject_id").n_unique())
        assert holders["subject_id"].is_between(11, 19).any()
        assert set(event_entry(tokenizer, code).bins.common) == set(holders.filter(pl.col("subject_id") >= 20)[:, 0])


def test_the_threshold_is_never_under_eleven(site):
    tokenizer = fit_tokenizer(site, load_profile(), min_people=1)
    assert tokenizer.codes == {*COMMON, "NINETEEN"}
    assert event_entry(tokenizer, "PH").twice
    assert tokenizer.min_people == 11
    assert SmallCellSuppression(1).min_people == 11
    assert GaussianMechanism(1, {"q": 1}, 1e-6, 1).min_people == 11


def test_a_summary_keeps_to_its_mechanisms_threshold(summaries):
    summary = summaries[20]
    counts = summary_counts(summary)
    assert min(counts) == 20 and not any(count % 20 for count in counts)
    assert_rests_on_twenty(tokenizer_from_summaries([summary]))


def test_merged_summaries_claim_the_lowest_threshold(summaries):
    assert tokenizer_from_summaries([summaries[20], summaries[11]]).min_people == 11


def test_the_gaussian_mechanism_names_no_key_under_its_threshold():
    rows = pl.DataFrame({"person": range(40), "family": 0, "key": ["rare"] * 19 + ["common"] * 21, "amount": 1})
    mechanism = GaussianMechanism(1e-3, {"q": 0.5, "people": 0.5}, 1e-6, min_people=20)
    assert mechanism.select("q", [rows])["key"].to_list() == ["common"]
    assert mechanism.people(3) == 20


def test_a_strict_site_keeps_its_threshold_with_a_laxer_federations_tokenizer(site, summaries):
    lax = tokenizer_from_summaries([summaries[11]])
    assert "NINETEEN" in lax.codes
    assert_rests_on_twenty(restrict_to_site(lax, site, min_people=20))
    assert_rests_on_twenty(extend_with_site(lax, site, min_people=20).tokenizer)


def test_a_strict_federations_threshold_holds_at_a_site_that_sets_none(site, summaries):
    strict = tokenizer_from_summaries([summaries[20]])
    assert_rests_on_twenty(restrict_to_site(strict, site))
    assert_rests_on_twenty(extend_with_site(strict, site).tokenizer)


def test_a_summary_survives_json_and_one_without_a_threshold_opens_as_eleven(summaries):
    stored = as_json(summaries[20])
    reader = TypeAdapter(Summary)
    assert reader.validate_json(json.dumps(stored)) == summaries[20]
    del stored["min_people"], stored["birth"]
    assert reader.validate_python(stored) == replace(summaries[20], min_people=11, birth="MEDS_BIRTH")


def test_a_tokenizer_stored_without_a_threshold_opens_as_eleven_and_keeps_its_id(tmp_path):
    roles = dict.fromkeys(("birth", "age", "death", "sex", "female", "male", "race", "drg", "sofa"), "^X")
    bans = {"never_in_sexes": [], "never_at_ages": [], "twice": True, "implies": []}
    stored = {
        "profile": roles | {"stays": {}, "hierarchies": {}},
        "scheme": "fitted",
        "entries": [{"kind": "event", "name": "A", "bare": True, "bins": None, "group": None} | bans],
        "gaps": [None],
        "stays": {},
        "descriptions": {},
        "one_discharge": False,
        "birth": "MEDS_BIRTH",
    }

    def opened(**more):
        (tmp_path / "shared.json").write_text(json.dumps({"format_version": 1} | stored | more))
        return load_tokenizer(tmp_path / "shared.json")

    assert opened().min_people == 11
    assert tokenizer_id(opened()) == checksum(stored) != tokenizer_id(opened(min_people=20))
    with pytest.raises(InputError, match="damaged"):
        opened(min_people=5)
