import json

import polars as pl
import pytest

from synthehr.cohort.hospital import GLUCOSE, RARE_CODES
from synthehr.cohort.read import CODE, ID, TIME, VALUE, open_cohort, sort_events
from synthehr.errors import InputError
from synthehr.fidelity import patient_arrays
from synthehr.fidelity.compare import compare, prepare_reference
from synthehr.fidelity.job import measure_fidelity
from synthehr.fidelity.metrics.r2 import headline_r2
from synthehr.fidelity.result import FIGURES

THIRDS = pl.when(ID % 3 > 0).then(pl.lit("train")).otherwise(pl.lit("held_out"))


@pytest.fixture(scope="module")
def reference(hospital):
    real = open_cohort(hospital)
    return prepare_reference(real.split("train"), real.split("held_out"), outcome="ICU_ADMISSION")


@pytest.fixture(scope="module")
def faulty_report(reference, stored, perfect):
    """Women's glucose values are shuffled among them, and one patient has a code of their own."""
    hit = (CODE == GLUCOSE) & (CODE == "GENDER//F").any().over(ID)
    events = perfect.with_columns(pl.when(hit).then(VALUE.shuffle(0).over(hit)).otherwise(VALUE))
    own = events.tail(1).with_columns(code=pl.lit("SECRETFAMILY//x"))
    return compare(reference, stored(pl.concat([events, own])))


def falling_short(figures):
    return {name for name, figure in figures.items() if figure.falls_short(FIGURES[name][1])}


def test_a_perfect_generator_scores_as_unseen_patients_do(reference, stored, perfect):
    cohort = stored(perfect)
    report = compare(reference, cohort)
    assert list(report.figures) == list(FIGURES)
    assert not falling_short(report.figures)
    assert all(f.synthetic.low <= f.synthetic.value <= f.synthetic.high for f in report.figures.values())
    assert report.figures["distinguish_auc"].synthetic.value == pytest.approx(0.5, abs=0.08)
    assert not report.classifier.by_source
    exact = headline_r2(reference.training.cohort, cohort)
    assert (report.unigram_r2, report.dimwise_r2) == pytest.approx(tuple(exact.values()), abs=1e-6)


def test_a_fault_that_r2_cannot_see_is_found_named_and_placed_in_its_stratum(faulty_report):
    assert faulty_report.unigram_r2 > 0.999
    assert "distinguish_auc" in falling_short(faulty_report.figures)
    top = faulty_report.classifier.by_source[0]
    assert (top.name, top.feature, top.synthetic_is) == (GLUCOSE, f"size of change: {GLUCOSE}", "higher")
    assert max(faulty_report.values, key=lambda row: row.change_ks or 0).code == GLUCOSE
    strata = {stratum.name: stratum.figures for stratum in faulty_report.strata}
    assert {"change_ks", "distinguish_auc"} <= falling_short(strata["female"])
    assert not falling_short(strata["male"])


def test_the_report_names_no_rare_code_and_gives_no_exact_real_count(faulty_report):
    text = json.dumps(faulty_report.to_json(), allow_nan=False)
    assert GLUCOSE in text
    assert not [code for code in (*RARE_CODES, "SECRETFAMILY") if code in text]
    assert faulty_report.token_groups[-1].group == "rare or unknown in training"
    assert all(group.real % 20 == 0 for group in faulty_report.token_groups[:-1])


def test_copies_of_the_real_patients_are_not_passed_off_as_a_good_score(reference):
    notes = compare(reference, reference.unseen.cohort, brief=True).notes
    assert "Outcome AUC lost is well under 0. Does the cohort hold copies" in notes[-1]


def test_a_cohort_that_breaks_the_link_to_the_outcome_loses_auc(stored, events_of):
    def events(linked):
        sick = {subject: subject % 4 == 0 for subject in range(240)}
        rows = [(s, 0, "LAB", float(sick[s] if linked else s % 8 > 3)) for s in sick]
        return events_of(rows + [(s, 48, "MEDS_DEATH" if sick[s] else "HOME", None) for s in sick])

    report = measure_fidelity(stored(events(True), THIRDS), stored(events(False)))
    assert report.usefulness.trained_on_real.value == 1
    assert report.figures["auc_loss"].synthetic.value == 0.5
    assert "auc_loss" in falling_short(report.figures)


def test_a_steered_cohort_is_compared_with_its_own_strata(stored, events_of):
    codes = [("GENDER//F", "A", "A", "B"), ("GENDER//M", "B", "C", "C")]
    real = events_of([(s, h, code, None) for s in range(50) for h, code in enumerate(codes[s % 2])])
    women = real.filter(ID % 2 == 0)
    assert measure_fidelity(stored(real, THIRDS), stored(women, where=["GENDER//F"])).unigram_r2 == 1
    assert measure_fidelity(stored(real, THIRDS), stored(women)).unigram_r2 < 0


STRIPPED = {
    "no values, births, deaths or splits": lambda e: e.filter(~CODE.str.starts_with("MEDS_")).with_columns(
        VALUE * None
    ),
    "only static events": lambda e: e.filter(TIME.is_null()),
    "no code in common": lambda e: e.with_columns(CODE + ID.cast(pl.String)),
    "enormous values": lambda e: e.with_columns(VALUE.sin().sign() * 3e38),
}


@pytest.mark.parametrize("strip", STRIPPED.values(), ids=STRIPPED)
@pytest.mark.filterwarnings("error")
def test_minimal_data_gives_a_report_on_either_side(stored, perfect, strip):
    events = perfect.filter(ID < 10**6 + 25)
    plain, bare = stored(events), stored(strip(events))
    assert measure_fidelity(bare, bare).unigram_r2 == 1
    report = measure_fidelity(plain, bare)
    json.dumps(report.to_json(), allow_nan=False)
    assert report.patients["unseen"] == "fewer than 11"
    assert report.notes


def test_counts_stay_exact_when_the_other_figures_use_a_sample(stored, perfect, monkeypatch):
    monkeypatch.setattr(patient_arrays, "SAMPLE_PATIENTS", 25)
    real, synthetic = stored(perfect), stored(sort_events(perfect.filter(ID % 2 == 0)))
    report = measure_fidelity(real, synthetic)
    assert report.unigram_r2 == headline_r2(real, synthetic)["unigram_r2"]
    assert report.token_groups[0].synthetic == 300
    assert "random sample" in report.notes[-1]


def test_too_few_people_and_unknown_outcomes_are_refused(reference, stored, perfect):
    few = stored(perfect.filter(ID < 10**6 + 10))
    with pytest.raises(InputError, match="11 training people"):
        prepare_reference(few, None)
    with pytest.raises(InputError, match="11 synthetic patients"):
        compare(reference, few)
    with pytest.raises(InputError, match="did you mean MEDS_DEATH"):
        prepare_reference(reference.training.cohort, None, outcome="MEDS_DEAHT")
