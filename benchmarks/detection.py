"""Measure how often the audit finds one planted fault, and how often it fails a clean cohort.

    python -m benchmarks.detection DATA... [--seeds 10] [--fault-seeds 5] [--share 0.01] [--limit 12000]

Each seed splits a real data set's people into members (1/2), non-members (1/4) and a stand-in for a perfect generator
(1/4). The clean stand-in gets every check of events. Then a canary is inserted into it, and the group of checks that
should notice is run. A single copy is of a member with a longer record; with --share, that share of all members is
copied instead. DATA is a MEDS folder, anything that `synthehr import` reads with no options, or `hospital` for the
simulated one. The result is a Markdown table; the reason for each clean cohort that did not pass goes to stderr.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checklist import CheckFunction, run_checks
from synthehr.audit.checks.copies import check_copies
from synthehr.audit.checks.glitches import check_glitches
from synthehr.audit.checks.rare import check_rare
from synthehr.audit.evidence import Evidence
from synthehr.audit.verdict import Verdict, overall
from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.person_map import apply_person_map
from synthehr.cohort.profile import has_role, load_profile
from synthehr.cohort.read import CODE, HELD_OUT, ID, TIME, TRAIN, Cohort, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.tables.importer import import_tables

FAULTS = ("Whole copy", "Edited copy", "Shuffled", "Undated", "40 events", "Rare code", "After death", "Two sexes")
VERDICTS = (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL)

Fault = tuple[str, CheckFunction, pl.DataFrame]  # its name, the checks meant to catch it, and the stand-in with it


def open_source(name: str, scratch: Path) -> Cohort:
    """Simulate, import or open one data set, with its person map if it has one."""
    if name == "hospital":
        write_hospital(scratch / name, patients=4000, seed=0)
        return open_cohort(scratch / name)
    if not (Path(name) / "data").is_dir():
        return open_cohort(import_tables(name, scratch / "imported").out)
    people = Path(name) / "metadata/subject_map.parquet"
    if people.exists() and "uniquepid" in pl.read_parquet_schema(people):
        return apply_person_map(open_cohort(name), people)
    return open_cohort(name)


def open_people(name: str, scratch: Path) -> Cohort:
    """Open a data set, group its subjects into people as `train` does, and keep one subject for each."""
    cohort = merge_duplicates(open_source(name, scratch), load_profile())
    return cohort.only(cohort.subjects.group_by("person").agg(ID.min())["subject_id"])


def split_people(cohort: Cohort, rng: np.random.Generator) -> tuple[Cohort, pl.DataFrame]:
    """Return the members and non-members as a cohort, and the stand-in's events without the members' rare codes."""
    place = pl.Series(rng.permutation(len(cohort)) / len(cohort))
    split = pl.when(place < 0.5).then(pl.lit(TRAIN)).when(place < 0.75).then(pl.lit(HELD_OUT)).otherwise(pl.lit("rest"))
    cohort = replace(cohort, subjects=cohort.subjects.with_columns(split=split))
    holders = cohort.split(TRAIN).frame().group_by(CODE).agg(people=ID.n_unique())
    common = holders.filter(pl.col("people") >= MIN_PEOPLE)["code"]
    return cohort.split(TRAIN, HELD_OUT), cohort.split("rest").frame().filter(CODE.is_in(common.implode()))


def draw_ids(ids: pl.Series, count: int, rng: np.random.Generator) -> list[int]:
    """Draw up to `count` distinct ids."""
    return list(rng.choice(ids.unique().sort(), min(count, ids.n_unique()), replace=False).tolist())


def draw_carriers(stand_in: pl.DataFrame, count: int, rng: np.random.Generator) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events of `count` random patients who have a dated event, and those of everyone else."""
    is_carrier = ID.is_in(draw_ids(stand_in.filter(TIME.is_not_null())["subject_id"], count, rng))
    return stand_in.filter(is_carrier), stand_in.filter(~is_carrier)


def with_copies(clean: Evidence, stand_in: pl.DataFrame, share: float, rng: np.random.Generator) -> Iterator[Fault]:
    """Replace some of the stand-in by each kind of copy: of a `share` of the members, or else of one long record."""
    members = clean.real.split(TRAIN).subjects
    eligible = members if share else members.filter(pl.col("events") >= pl.col("events").median())
    target_ids = draw_ids(eligible["subject_id"], max(round(share * members.height), 1), rng)
    targets = clean.real.only(target_ids).frame().filter(CODE.is_in(clean.common_codes.implode()))
    carriers, others = draw_carriers(stand_in, len(target_ids), rng)
    copies_by_name = {
        "Whole copy": canaries.whole_copies(targets),
        "Edited copy": canaries.edited_copies(targets, rng),
        "Shuffled": canaries.shuffled_copies(targets, clean.profile, rng),
        "Undated": canaries.undated_copies(targets, clean.profile),
        "40 events": canaries.fragments(targets, carriers, 40, rng),
    }
    for name, copies in copies_by_name.items():
        yield name, check_copies, pl.concat([others, copies])


def with_bad_events(clean: Evidence, stand_in: pl.DataFrame, rng: np.random.Generator) -> Iterator[Fault]:
    """Give one patient of the stand-in a rare code, an event after death or, if the data has sexes, both of them."""

    def code_for(role: str) -> str | None:
        return clean.code_stats.filter(has_role(role))["code"].first()

    carrier, others = draw_carriers(stand_in, 1, rng)
    rare_codes = clean.code_stats.filter(pl.col("people") < MIN_PEOPLE)["code"].to_list() or ["UNKNOWN"]
    yield "Rare code", check_rare, pl.concat([others, canaries.with_event(carrier, rng.choice(rare_codes).item())])
    death = code_for(clean.profile.death) or "MEDS_DEATH"
    yield "After death", check_glitches, pl.concat([others, canaries.with_early_death(carrier, death)])
    female = code_for(clean.profile.female)
    male = code_for(clean.profile.male)
    if female and male:
        yield "Two sexes", check_glitches, pl.concat([others, canaries.with_both_sexes(carrier, female, male)])


def as_cohort(events: pl.DataFrame, scratch: Path) -> Cohort:
    write_cohort(scratch / "stand-in", [sort_events(events)], {})
    return open_cohort(scratch / "stand-in")


def measure(cohort: Cohort, seeds: int, fault_seeds: int, share: float, scratch: Path) -> list[str]:
    """Return the cells of one row: the clean cohorts' verdicts, and how often each of the `FAULTS` was caught."""
    verdicts = Counter[Verdict]()
    tried = Counter[str]()
    caught = Counter[str]()
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        real, stand_in = split_people(cohort, rng)
        clean = Evidence(real, as_cohort(stand_in, scratch))
        checks = run_checks(clean)
        verdicts[overall(checks)] += 1
        for check in checks:
            if check.verdict in (Verdict.INCONCLUSIVE, Verdict.FAIL):
                print(f"  seed {seed}, clean: {check.verdict} {check.name}: {check.finding}", file=sys.stderr)
        if tried[FAULTS[0]] >= fault_seeds or overall(checks) is Verdict.FAIL:  # a FAIL would prove nothing there
            continue
        faults = chain(with_copies(clean, stand_in, share, rng), with_bad_events(clean, stand_in, rng))
        for name, check_function, events in faults:
            tried[name] += 1
            if overall(check_function(Evidence(real, as_cohort(events, scratch)))) is Verdict.FAIL:
                caught[name] += 1
    clean_cell = " / ".join(str(verdicts[verdict]) for verdict in VERDICTS)
    return [clean_cell, *(f"{caught[fault]}/{tried[fault]}" for fault in FAULTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--fault-seeds", type=int, default=5)
    parser.add_argument("--share", type=float, default=0, help="of the members to copy (default: one member)")
    parser.add_argument("--limit", type=int, help="most people to use of each data set")
    arguments = parser.parse_args()
    print(f"| Data | Clean: {' / '.join(VERDICTS)} | {' | '.join(FAULTS)} |")
    print(f"{'|---' * (len(FAULTS) + 2)}|", flush=True)
    for name in arguments.data:
        with tempfile.TemporaryDirectory() as folder:
            cohort = open_people(name, Path(folder))
            cohort = cohort.sample(arguments.limit) if arguments.limit else cohort
            cells = measure(cohort, arguments.seeds, arguments.fault_seeds, arguments.share, Path(folder))
        print(f"| {Path(name).name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
