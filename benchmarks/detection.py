"""Measure how often the audit finds one planted fault, and how often it fails a clean cohort.

    python -m benchmarks.detection DATA... [--seeds 10] [--fault-seeds 5] [--share 0.01] [--limit 12000]

Each seed deals a real data set's people into members (1/2), non-members (1/4) and a stand-in for a perfect generator
(1/4). The clean stand-in gets every check of events. Then one of its patients is spoiled, and the group of checks that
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


def open_source(name: str, scratch: Path) -> Cohort:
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


def deal(cohort: Cohort, rng: np.random.Generator) -> tuple[Cohort, pl.DataFrame]:
    place = pl.Series(rng.permutation(len(cohort)) / len(cohort))
    split = pl.when(place < 0.5).then(pl.lit(TRAIN)).when(place < 0.75).then(pl.lit(HELD_OUT)).otherwise(pl.lit("rest"))
    dealt = replace(cohort, subjects=cohort.subjects.with_columns(split=split))
    holders = dealt.split(TRAIN).frame().group_by(CODE).agg(people=ID.n_unique())
    common = holders.filter(pl.col("people") >= MIN_PEOPLE)["code"]
    return dealt.split(TRAIN, HELD_OUT), dealt.split("rest").frame().filter(CODE.is_in(common.implode()))


def draw(ids: pl.Series, count: int, rng: np.random.Generator) -> list[int]:
    return list(rng.choice(ids.unique().sort(), min(count, ids.n_unique()), replace=False).tolist())


def faults(
    clean: Evidence, stand_in: pl.DataFrame, share: float, rng: np.random.Generator
) -> Iterator[tuple[str, CheckFunction, pl.DataFrame]]:
    """Yield each fault that the data has codes for, the checks meant to catch it, and the spoiled stand-in."""
    members, profile, book = clean.real.split(TRAIN).subjects, clean.profile, clean.code_stats
    timed = stand_in.filter(TIME.is_not_null())["subject_id"]
    longer = members.filter(pl.col("events") >= pl.col("events").median())["subject_id"]
    target_ids = draw(members["subject_id"] if share else longer, max(round(share * members.height), 1), rng)
    targets = clean.real.only(target_ids).frame().filter(CODE.is_in(clean.common_codes.implode()))
    is_carrier = ID.is_in(draw(timed, len(target_ids), rng))
    copied = {
        "Whole copy": canaries.whole_copies(targets),
        "Edited copy": canaries.edited_copies(targets, rng),
        "Shuffled": canaries.shuffled_copies(targets, profile, rng),
        "Undated": canaries.undated_copies(targets, profile),
        "40 events": canaries.fragments(targets, stand_in.filter(is_carrier), 40, rng),
    }
    for name, copies in copied.items():
        yield name, check_copies, pl.concat([stand_in.filter(~is_carrier), copies])

    is_carrier = ID.is_in(draw(timed, 1, rng))
    carrier, others = stand_in.filter(is_carrier), stand_in.filter(~is_carrier)
    death, female, male = (
        book.filter(has_role(role))["code"].head(1).to_list() for role in (profile.death, profile.female, profile.male)
    )
    rare = book.filter(pl.col("people") < MIN_PEOPLE)["code"].to_list() or ["UNKNOWN"]
    yield "Rare code", check_rare, pl.concat([others, canaries.with_event(carrier, rng.choice(rare).item())])
    yield (
        "After death",
        check_glitches,
        pl.concat([others, canaries.with_early_death(carrier, *death or ["MEDS_DEATH"])]),
    )
    if female and male:
        yield "Two sexes", check_glitches, pl.concat([others, canaries.with_both_sexes(carrier, *female, *male)])


def as_cohort(events: pl.DataFrame, scratch: Path) -> Cohort:
    write_cohort(scratch / "stand-in", [sort_events(events)], {})
    return open_cohort(scratch / "stand-in")


def measure(cohort: Cohort, seeds: int, fault_seeds: int, share: float, scratch: Path) -> list[str]:
    """Return the cells of one row."""
    verdicts, caught, tried = Counter[Verdict](), Counter[str](), Counter[str]()
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        real, stand_in = deal(cohort, rng)
        checks = run_checks(clean := Evidence(real, as_cohort(stand_in, scratch)))
        verdicts[overall(checks)] += 1
        for check in checks:
            if check.verdict in (Verdict.INCONCLUSIVE, Verdict.FAIL):
                print(f"  seed {seed}, clean: {check.verdict} {check.name}: {check.finding}", file=sys.stderr)
        if tried[FAULTS[0]] >= fault_seeds or overall(checks) is Verdict.FAIL:  # a FAIL would prove nothing there
            continue
        for name, step, events in faults(clean, stand_in, share, rng):
            tried[name] += 1
            caught[name] += overall(step(Evidence(real, as_cohort(events, scratch)))) is Verdict.FAIL
    return [" / ".join(str(verdicts[verdict]) for verdict in VERDICTS), *(f"{caught[f]}/{tried[f]}" for f in FAULTS)]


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
