"""Choose the vocabulary, and learn which rules the training data keeps. Every count is of people."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE, YEAR
from synthehr.errors import InputError
from synthehr.timeline.records import TidyEvents, last_of, matches, tidy
from synthehr.timeline.tokenizer import DEATH, Entry, StayRules
from synthehr.timeline.vocab_arrays import AGE_BANDS, MAX_CONDITIONS, MAX_STAYS

MAX_CODES = 100_000
ORDINARY_SHARE = 0.02  # an irregularity of this many of the people at risk is ordinary, however few they are
SURPRISE = 8  # a code is tied to a sex or an age if this many people were expected elsewhere, and none came
_BANDS = 2 + AGE_BANDS  # the two sexes, then the decades


@dataclass(frozen=True)
class Survey:
    """What a vocabulary is chosen from."""

    codes: pl.DataFrame  # name, static, people, valued (people), values (events), bare, band0... (people)
    bands: np.ndarray  # people seen in each sex and decade
    endings: dict[str, int]  # people whose last discharge has this code
    several: dict[str, int]  # people with two static codes of this group
    stays: dict[str, np.ndarray]  # people with this kind of stay, and with each irregularity of StayRules
    births: dict[str, int]  # people whose date of birth has this code
    min_people: int  # the fewest that anything chosen may rest on

    @property
    def birth(self) -> str | None:
        """The commonest code for birth, if enough people have it."""
        people, code = max(((people, code) for code, people in self.births.items()), default=(0, ""))
        return code if people >= self.min_people else None


def tidy_batches(cohort: Cohort, profile: Profile) -> Iterator[tuple[TidyEvents, np.ndarray]]:
    """Yield records, each with its subjects' people."""
    for events in cohort.batches():
        records = tidy(events, profile)
        subjects = pl.DataFrame({"subject_id": records.ids})
        yield records, subjects.join(cohort.subjects, on="subject_id", maintain_order="left")["person"].to_numpy()


def static_group(name: str, profile: Profile) -> str:
    return "sex" if matches(profile.sex, [name])[0] else name.split("/")[0]


def irregular_stays(records: TidyEvents, start: str, end: str) -> list[np.ndarray]:
    """Return the owners of any such stay, and of each irregularity that StayRules names."""
    opens, closes = (matches(pattern, records.names)[records.code] & ~records.static for pattern in (start, end))
    rows = np.flatnonzero(opens | closes)
    rows = rows[np.lexsort((closes[rows], records.time[rows], records.owner[rows]))]
    owner, opens = records.owner[rows], opens[rows]
    net = pl.col("step").cum_sum()
    depth = (net - net.cum_min().clip(upper_bound=0)).over("owner")  # an end without a start closes nothing
    after = pl.DataFrame({"owner": owner, "step": 2 * opens - 1}).select(depth).to_series().to_numpy()
    before, last = np.roll(after, 1) * (np.diff(owner, prepend=-1) == 0), np.diff(owner, append=-1) != 0
    waits = ~last & (np.diff(records.time[rows], append=0) > 0)
    kinds = (opens & (before > 0), ~opens & (before == 0), last & (after > 0), waits & (after > 1))
    return [owner, *(owner[kind] for kind in kinds)]


def _code_counts(records: TidyEvents, person: np.ndarray, profile: Profile) -> tuple[pl.DataFrame, np.ndarray]:
    sexes = (records.having(matches(sex, records.names)[records.code]) for sex in (profile.female, profile.male))
    sex = sum(having << bit for bit, having in enumerate(sexes))
    age = (records.time - records.birth[records.owner]) / YEAR
    decade = np.nan_to_num(age // 10).clip(0, AGE_BANDS - 1).astype(np.int64)
    events = pl.DataFrame(
        {
            "code": records.code,
            "static": records.static,
            "person": person[records.owner],
            "values": ~np.isnan(records.value),
            "bands": np.asarray(sex)[records.owner] | np.where(records.static | np.isnan(age), 0, 4 << decade),
        }
    )
    held = events.group_by("code", "static", "person").agg(
        pl.col("values").sum(), pl.col("bands").bitwise_or(), n=pl.len()
    )
    in_bands = [((pl.col("bands") & 1 << band) > 0).sum().alias(f"band{band}") for band in range(_BANDS)]
    counts = held.group_by("code", "static").agg(
        pl.col("values").sum(),
        *in_bands,
        people=pl.len(),
        valued=(pl.col("values") > 0).sum(),
        bare=(pl.col("values") < pl.col("n")).sum(),
    )
    bands = held.group_by("person").agg(pl.col("bands").bitwise_or()).select(in_bands).to_numpy()[0]
    return counts.with_columns(name=pl.Series(records.names, dtype=pl.String).gather(counts["code"])).drop(
        "code"
    ), bands


def _people_by(keys: Sequence[str], person: np.ndarray) -> pl.DataFrame:
    table = pl.DataFrame({"key": pl.Series(keys, dtype=pl.String), "person": person})
    return table.group_by("key").agg(pl.col("person").n_unique())


def survey(train: Cohort, profile: Profile, min_people: int = MIN_PEOPLE) -> Survey:
    """Count the people behind each code and rule. `min_people` can raise the threshold, but not lower it."""
    codes: list[pl.DataFrame] = []
    endings, several = [], []
    births: Counter[str] = Counter()
    bands, stays = np.zeros(_BANDS), {name: np.zeros(1 + len(fields(StayRules))) for name in profile.stays}
    for records, person in tidy_batches(train, profile):
        counts, seen = _code_counts(records, person, profile)
        codes, bands = (
            [pl.concat([*codes, counts]).group_by("name", "static").sum().select(counts.columns)],
            bands + seen,
        )
        for name, stay in profile.stays.items():
            stays[name] += [len(np.unique(person[owners])) for owners in irregular_stays(records, stay.start, stay.end)]
        births.update(dict(records.births(person)["name"].value_counts().iter_rows()))
        names = np.array(records.names, dtype=object)
        last = last_of(matches(profile.stays["hospital"].end, records.names)[records.code], records.owner)
        endings.append(_people_by(names[records.code[last]].tolist(), person[records.owner[last]]))
        statics = pl.DataFrame({"owner": records.owner[records.static], "code": records.code[records.static]}).unique()
        groups = {code: static_group(names[code], profile) for code in statics["code"].unique()}
        statics = statics.select("owner", group=pl.col("code").replace_strict(groups, return_dtype=pl.String))
        twice = statics.filter(statics.is_duplicated())
        several.append(_people_by(twice["group"].to_list(), person[twice["owner"].to_numpy()]))
    totals = (dict(pl.concat(parts).group_by("key").sum().iter_rows()) for parts in (endings, several))
    return Survey(codes[0], bands, next(totals), next(totals), stays, births, max(min_people, MIN_PEOPLE))


def is_ordinary(people: float, at_risk: float, min_people: int) -> bool:
    """Say whether enough people break a rule that the grammar must allow it."""
    return bool(people >= min_people or people > ORDINARY_SHARE * at_risk)


def stay_rules(found: Survey) -> dict[str, StayRules]:
    if len(found.stays) > MAX_STAYS:
        raise InputError(f"The profile names {len(found.stays)} kinds of stay; the limit is {MAX_STAYS}.")
    return {
        name: StayRules(*(is_ordinary(n, counts[0], found.min_people) for n in counts[1:]))
        for name, counts in found.stays.items()
    }


def _ranks(names: Sequence[str], profile: Profile) -> np.ndarray:
    """Order an instant: stays open first and close last, innermost in between; then the DRG; then death."""
    stays = list(profile.stays.values())
    roles = [*(stay.start for stay in stays), "", *(stay.end for stay in reversed(stays)), profile.drg, profile.death]
    ranks = np.full(len(names), len(stays))
    for rank, pattern in enumerate(roles):
        if pattern:
            ranks[matches(pattern, names)] = rank
    return ranks


def _ties(
    seen: np.ndarray, holders: int, shares: np.ndarray, min_people: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sexes and decades that a code does not come in, from the people `seen` with it in each band."""
    expected = holders * shares
    sexes = [
        sex for sex in range(2) if expected[sex] >= SURPRISE / 2 and not is_ordinary(seen[sex], holders, min_people)
    ]
    decades, had = np.arange(AGE_BANDS), np.flatnonzero(seen[2:])
    far = (decades < had[0] - 1) | (decades > had[-1] + 1) if len(had) else False
    return tuple(sexes), tuple(decades[(seen[2:] == 0) & (expected[2:] >= SURPRISE) | far].tolist())


def code_entries(found: Survey, profile: Profile, people: int) -> tuple[list[Entry], list[Entry]]:
    """Return the static and the timed codes that enough people have, each with its rules."""
    min_people = found.min_people
    common = found.codes.filter(pl.col("people") >= min_people)
    if common.height > MAX_CODES:
        raise InputError(
            f"The data has {common.height:,} common codes; the limit is {MAX_CODES:,}. Use --exclude-code."
        )
    ranks = _ranks(common["name"].to_list(), profile)
    statics, events = [], []
    for rank, row in sorted(zip(ranks, common.iter_rows(named=True), strict=True), key=lambda r: (r[0], r[1]["name"])):
        bare = row["bare"] > 0 or row["valued"] < min_people
        if row["static"]:
            group = static_group(row["name"], profile)
            exclusive = group == "sex" or not is_ordinary(found.several.get(group, 0), people, min_people)
            statics.append(Entry("static", row["name"], bare, group=group if exclusive else None))
            continue
        seen = np.array([row[f"band{band}"] for band in range(_BANDS)])
        closes = rank > len(profile.stays)  # anyone's record must be able to close
        sexes, ages = ((), ()) if closes else _ties(seen, row["people"], found.bands / people, min_people)
        events.append(Entry("event", row["name"], bare, never_in_sexes=sexes, never_at_ages=ages))
    return sorted(statics, key=lambda entry: (entry.group or "", entry.name)), events


def choose_entries(found: Survey, profile: Profile, people: int, conditions: Sequence[str]) -> list[Entry]:
    """Return the vocabulary, still without bins."""
    statics, events = code_entries(found, profile, people)
    if not events:
        raise InputError(
            f"No timed code is shared by {found.min_people} training people, so there is nothing to learn."
        )
    names = [entry.name for entry in events]
    wanted = sorted({*conditions} - {DEATH})
    for prefix in wanted:
        if not any(name.startswith(prefix) for name in names):
            raise InputError(
                f"--condition-on {prefix}: no timed code that {found.min_people} training people have starts so."
            )
    wanted += [DEATH] * bool(matches(profile.death, names).any())
    if len(wanted) > MAX_CONDITIONS:
        raise InputError(f"--condition-on takes at most {MAX_CONDITIONS - 1} codes.")
    endings = sorted(name for name in names if found.endings.get(name, 0) >= found.min_people)
    return [
        Entry("start"),
        Entry("hidden"),
        *statics,
        Entry("age"),
        Entry("clock"),
        *(entry for name in wanted for entry in (Entry("has", name), Entry("lacks", name))),
        *(Entry("ending", name) for name in ["", *endings]),
        Entry("length"),
        *events,
    ]
