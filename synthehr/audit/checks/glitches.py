"""Glitches: records that break the rules of a timeline or of medicine more often than real ones do."""

import polars as pl

from synthehr.audit import canaries
from synthehr.audit.codebook import AGE, BATCH_EVENTS, demographics, with_role
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import (
    Check,
    CheckGroup,
    Verdict,
    by_bounds,
    control,
    doubt_if,
    fail_if,
    min_reported_count,
    not_tested,
    round_up,
    share_in_words,
)
from synthehr.cohort.profile import Profile, StayPatterns, has_role
from synthehr.cohort.read import CODE, HELD_OUT, ID, TIME, TRAIN, VALUE, Cohort, sort_events
from synthehr.cohort.strata import record_starts
from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.rates import Rate, compare_rates, difference, growth_needed
from synthehr.stats.significance import excess_p

BEFORE_BIRTH, AFTER_DEATH, TWO_SEXES = NEVER = ("events before birth", "events after death", "two sexes")
OTHER_SEX, OTHER_AGE, IMPOSSIBLE = LEARNED = ("codes of the other sex", "codes of another age", "impossible values")
_UNPAIRED = "unpaired {} stays"
_MARKER = r"(?:^|[_/])(START|END|STOP)(?:/|$)"
_GRACE = pl.duration(days=1)
_AGE_MARGIN = 10  # years beyond the youngest and the oldest training person with a code
_STRAY_SEX = 0.02  # real data has the odd patient with the other sex's code
_FEWEST_VALUES = 20
_MOST_UNMATCHED = 0.25


def _rules(events: pl.DataFrame, codebook: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """For each code in a batch: its role, and the sex, ages and values that the real data allows it."""
    women, men, low, high = map(pl.col, ("women", "men", "low", "high"))
    known = pl.col("people") >= MIN_PEOPLE
    demographic = has_role(profile.birth) | has_role(profile.sex) | has_role(profile.race)
    ranged = pl.col("sampled") >= _FEWEST_VALUES
    return (
        events.select(CODE.unique())
        .join(codebook, on="code", how="left")
        .select(
            CODE,
            demographic=demographic,
            is_birth=has_role(profile.birth),
            is_death=has_role(profile.death),
            is_sex=has_role(profile.sex),
            women_only=~demographic & (women >= MIN_PEOPLE) & (men <= _STRAY_SEX * women),
            men_only=~demographic & (men >= MIN_PEOPLE) & (women <= _STRAY_SEX * men),
            youngest=pl.when(known).then(pl.col("youngest") - _AGE_MARGIN),
            oldest=pl.when(known & (pl.col("oldest") < 80)).then(pl.col("oldest") + _AGE_MARGIN),
            valueless=known & (pl.col("valued") == 0),
            least=pl.when(ranged).then(pl.max_horizontal(2 * low - high, pl.when(low >= 0).then(0))),
            most=pl.when(ranged).then(2 * high - low),
        )
    )


def _unpaired(events: pl.DataFrame, stay: StayPatterns) -> pl.Series:
    """Return the subjects with a stay that never ends, ends without a start, or starts inside another."""
    step = has_role(stay.start).cast(pl.Int64) - has_role(stay.end).cast(pl.Int64)
    rows = with_role(events, f"(?:{stay.start})|(?:{stay.end})").with_columns(step=step)
    depth = pl.col("step").cum_sum()
    instants = rows.group_by(ID, TIME, maintain_order=True).agg(pl.col("step").sum())
    broken = instants.group_by(ID).agg(broken=(depth.min() < 0) | (depth.max() > 1) | (depth.last() != 0))
    return broken.filter("broken")["subject_id"]


def _unmatched(events: pl.DataFrame) -> pl.Series:
    """Return the subjects in whom many codes such as TIMELINE_START or INFUSION_END//x lack their opposite."""
    counts = with_role(events, _MARKER).group_by(ID, CODE).len()
    signed = pl.col("len").cast(pl.Int64) * pl.when(CODE.str.extract(_MARKER) == "START").then(1).otherwise(-1)
    families = counts.group_by(ID, family=CODE.str.replace(_MARKER + ".*", "")).agg(
        pl.col("len").sum(), net=signed.sum()
    )
    shares = families.group_by(ID).agg(share=pl.col("net").abs().sum() / pl.col("len").sum())
    return shares.filter(pl.col("share") > _MOST_UNMATCHED)["subject_id"]


def find_glitches(events: pl.DataFrame, codebook: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id and one Boolean column for each glitch, for a batch of whole, sorted subjects."""
    who = demographics(events, profile).join(record_starts(events, profile).select(ID, "start"), on="subject_id")
    female, male = pl.col("female"), pl.col("male")
    per_event = {
        BEFORE_BIRTH: pl.col("birth") > TIME,
        AFTER_DEATH: pl.col("death") + _GRACE < TIME,
        TWO_SEXES: female & male,
        "demographics in mid-timeline": pl.col("demographic") & (pl.col("start") < TIME),
        OTHER_SEX: (female != male) & (pl.col("women_only") & male | pl.col("men_only") & female),
        OTHER_AGE: (pl.col("youngest") > AGE) | (pl.col("oldest") < AGE),
        IMPOSSIBLE: (pl.col("least") > VALUE) | (pl.col("most") < VALUE) | pl.col("valueless") & VALUE.is_not_null(),
    }
    once = ("is_birth", "is_death", "is_sex")
    flags = (
        events.lazy()
        .join(_rules(events, codebook, profile).lazy(), on="code")
        .join(who.lazy(), on="subject_id")
        .select(ID, *once, **per_event)
        .group_by(ID)
        .agg(pl.col(list(per_event)).any(), pl.col(once).sum())
        .with_columns((pl.max_horizontal(once) > 1).alias("repeated birth, death or sex"))
        .drop(once)
        .collect()
    )
    broken = {_UNPAIRED.format(name): _unpaired(events, stay) for name, stay in profile.stays.items()}
    broken["unmatched starts and ends"] = _unmatched(events)
    return flags.with_columns(ID.is_in(ids.implode()).alias(name) for name, ids in broken.items()).sort(ID)


def glitches_of(cohort: Cohort, codebook: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    return pl.concat(find_glitches(events, codebook, profile) for events in cohort.batches(BATCH_EVENTS))


def judge_glitch(synthetic: Rate, real: Rate, level: float, policy: Policy) -> Verdict:
    """Judge the share of synthetic patients with a glitch, less the share of real ones."""
    excess = compare_rates(difference, synthetic, real, level)
    # What is released is this very cohort, so in clearing it only the real share is uncertain.
    counted = compare_rates(lambda _, baseline: synthetic.share - baseline, synthetic, real, level)
    counts = (round(number) for share, size in (synthetic, real) for number in (share * size, size))
    return by_bounds(
        excess._replace(high=counted.high),
        policy.max_glitch_excess,
        policy.max_glitch_excess_bound,
        significant=excess_p(*counts) < level,
    )


def _more_patients(name: str, synthetic: Rate, real: Rate, policy: Policy) -> str:
    """Say how many patients would settle a glitch check."""
    growth = growth_needed(difference, synthetic, real, policy.max_glitch_excess_bound)
    patients, people = (round_up(max(growth * rate.size, policy.min_non_members)) for rate in (synthetic, real))
    split = HELD_OUT if name in LEARNED else TRAIN
    return f"Sample about {patients:,} patients. If that does not settle it, it takes about {people:,} in `{split}`."


def _compare(name: str, synthetic: pl.Series, real: pl.DataFrame, tests: int, evidence: Evidence) -> Check:
    policy, training = evidence.policy, real.filter(split=TRAIN)
    # A rule learned from the training people fits them too well, so its real rate is that of the held-out people.
    baseline = real.filter("comparable", split=HELD_OUT if name in LEARNED else TRAIN)
    count, real_count, people = int(synthetic.sum()), int(baseline[name].sum()), baseline["person"].n_unique()
    figures = {"synthetic": share_in_words(count, len(synthetic), policy), "real": "too few people"}
    if people >= min_reported_count(policy):
        affected = baseline.filter(name)["person"].n_unique()
        figures["real"] = share_in_words(real_count, baseline.height, policy, (affected, people - affected))
    finding = f"Synthetic patients: {figures['synthetic']}. Real patients: {figures['real']}."
    rates = Rate(count / len(synthetic), len(synthetic)), Rate(real_count / max(baseline.height, 1), baseline.height)
    if name in NEVER and not training[name].any():
        verdict = fail_if(count)
    elif people < min_reported_count(policy):  # the real share may be anything, down to none
        verdict = doubt_if(rates[0].share > min(policy.max_glitch_excess, policy.max_glitch_excess_bound))
    else:
        verdict = judge_glitch(*rates, policy.level(tests), policy)
    remedy = ""
    if verdict is Verdict.FAIL:
        remedy = "The generator writes malformed records. Sample at temperature 1 or below, or train for longer."
    elif verdict is Verdict.INCONCLUSIVE:
        remedy = _more_patients(name, *rates, policy)
    return Check(name, CheckGroup.GLITCHES, verdict, finding, remedy, figures)


def _untestable(codebook: pl.DataFrame, profile: Profile) -> dict[str, str]:
    """Return, with the reason, the glitches that rest on a kind of code that the real data lacks."""
    needs = {
        BEFORE_BIRTH: {"birth": profile.birth},
        AFTER_DEATH: {"death": profile.death},
        TWO_SEXES: {"female": profile.female, "male": profile.male},
        OTHER_SEX: {"female": profile.female, "male": profile.male},
    }
    needs |= {
        _UNPAIRED.format(name): {f"the start of {name} stays": stay.start} for name, stay in profile.stays.items()
    }
    return {
        glitch: f"No code in the real data is known to mean {meaning}."
        for glitch, roles in needs.items()
        for meaning, role in roles.items()
        if codebook.filter(has_role(role)).is_empty()
    }


def _controls(evidence: Evidence, real: pl.DataFrame, tests: int) -> list[Check]:
    """Spoil some synthetic patients with each glitch that the data has codes for."""
    profile, hosts = evidence.profile, evidence.hosts
    timed = hosts.filter(TIME.is_not_null().any().over(ID))
    birth, death, female, male = (
        evidence.codebook.filter(has_role(role))["code"].head(1).to_list()
        for role in (profile.birth, profile.death, profile.female, profile.male)
    )
    spoiled = {BEFORE_BIRTH: canaries.born_too_late(timed, *birth)} if birth else {}
    spoiled |= {AFTER_DEATH: canaries.dead_too_early(timed, *death)} if death else {}
    spoiled |= {TWO_SEXES: canaries.of_two_sexes(hosts, *female, *male)} if female and male else {}
    untestable = _untestable(evidence.codebook, profile)
    checks = []
    for name in NEVER:
        title = f"planted glitch: {name}"
        if name in untestable:
            checks.append(not_tested(title, CheckGroup.CONTROLS, untestable[name]))
        elif spoiled[name].is_empty():
            checks.append(
                not_tested(title, CheckGroup.CONTROLS, "The synthetic patients have no dated event to spoil.")
            )
        elif real[name].sum() >= real.height / 2:
            checks.append(
                not_tested(title, CheckGroup.CONTROLS, "Most real patients have it, so no excess can be planted.")
            )
        else:
            flagged = find_glitches(sort_events(spoiled[name]), evidence.codebook, profile)[name]
            checks.append(control(title, _compare(name, flagged, real, tests, evidence)))
    return checks


def check_glitches(evidence: Evidence) -> list[Check]:
    """Return a check for each glitch, and the controls."""
    cohort = evidence.real.split(TRAIN, HELD_OUT)
    real, synthetic = (glitches_of(c, evidence.codebook, evidence.profile) for c in (cohort, evidence.synthetic))
    real = real.join(cohort.subjects.select(ID, "person", "split"), on="subject_id")
    real = real.join(evidence.subjects.select(ID, "comparable"), on="subject_id")
    names = synthetic.drop("subject_id").columns
    untestable = _untestable(evidence.codebook, evidence.profile)
    checks = [
        not_tested(name, CheckGroup.GLITCHES, untestable[name])
        if name in untestable and not synthetic[name].any()
        else _compare(name, synthetic[name], real, len(names), evidence)
        for name in names
    ]
    return checks + _controls(evidence, real, len(names))
