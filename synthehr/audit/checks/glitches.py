"""Validity checks: find glitches, the records that break a rule of timelines or of medicine, and compare their rates.

Real data has glitches too, so a synthetic cohort fails for having more of them.
"""

import polars as pl

from synthehr.audit import canaries
from synthehr.audit.code_stats import AGE, AUDIT_BATCH_EVENTS, demographics, events_with_role
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import (
    Check,
    CheckGroup,
    Verdict,
    fail_if,
    inconclusive_if,
    min_reported_count,
    not_tested,
    positive_control,
    round_up,
    share_in_words,
    verdict_by_limits,
)
from synthehr.cohort.profile import Profile, StayPatterns, has_role
from synthehr.cohort.read import CODE, HELD_OUT, ID, TIME, TRAIN, VALUE, Cohort, sort_events
from synthehr.cohort.strata import record_starts
from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.rates import Rate, compare_rates, difference, growth_needed
from synthehr.stats.significance import excess_p

# One patient with one of these glitches fails a cohort, unless the training data has it too.
BEFORE_BIRTH = "events before birth"
AFTER_DEATH = "events after death"
TWO_SEXES = "two sexes"
_ZERO_TOLERANCE = (BEFORE_BIRTH, AFTER_DEATH, TWO_SEXES)

# These break rules that are learned from the real data.
OTHER_SEX = "codes of the other sex"
OTHER_AGE = "codes of another age"
IMPOSSIBLE_VALUES = "impossible values"
_LEARNED = (OTHER_SEX, OTHER_AGE, IMPOSSIBLE_VALUES)

_UNPAIRED_STAYS = "unpaired {} stays"
_START_OR_END = r"(?:^|[_/])(START|END|STOP)(?:/|$)"  # within a code
_DEATH_GRACE = pl.duration(days=1)  # an event this soon after a death is no glitch
_AGE_MARGIN = 10  # years beyond the youngest and the oldest training person with a code
_OPEN_ENDED_AGE = 80  # a code that a training person has at this age has no upper limit of age
_STRAY_SEX_RATIO = 0.02  # real data has the odd patient with the other sex's code
_MIN_VALUES_FOR_RANGE = 20
_MAX_UNMATCHED_SHARE = 0.25  # of a patient's codes for starts and ends


def _code_rules(events: pl.DataFrame, code_stats: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return, for each code in a batch, its role and the sex, ages and values that the real data allows it.

    A limit is null where the real data sets none.
    """
    women = pl.col("women")
    men = pl.col("men")
    low = pl.col("low")
    high = pl.col("high")
    is_common = pl.col("people") >= MIN_PEOPLE
    is_demographic = has_role(profile.birth) | has_role(profile.sex) | has_role(profile.race)
    has_range = pl.col("sampled_values") >= _MIN_VALUES_FOR_RANGE
    zero_if_never_negative = pl.when(low >= 0).then(0)
    return (
        events.select(CODE.unique())
        .join(code_stats, on="code", how="left")
        .select(
            CODE,
            is_demographic=is_demographic,
            is_birth=has_role(profile.birth),
            is_death=has_role(profile.death),
            is_sex=has_role(profile.sex),
            women_only=~is_demographic & (women >= MIN_PEOPLE) & (men <= _STRAY_SEX_RATIO * women),
            men_only=~is_demographic & (men >= MIN_PEOPLE) & (women <= _STRAY_SEX_RATIO * men),
            min_age=pl.when(is_common).then(pl.col("youngest") - _AGE_MARGIN),
            max_age=pl.when(is_common & (pl.col("oldest") < _OPEN_ENDED_AGE)).then(pl.col("oldest") + _AGE_MARGIN),
            takes_no_value=is_common & (pl.col("people_with_value") == 0),
            # A value may lie outside the code's central range by as much as that range's width.
            min_value=pl.when(has_range).then(pl.max_horizontal(2 * low - high, zero_if_never_negative)),
            max_value=pl.when(has_range).then(2 * high - low),
        )
    )


def _subjects_with_unpaired_stay(events: pl.DataFrame, stay: StayPatterns) -> pl.Series:
    """Return the subjects with a stay that never ends, ends without a start, or starts inside another."""
    change = has_role(stay.start).cast(pl.Int64) - has_role(stay.end).cast(pl.Int64)
    edges = events_with_role(events, f"(?:{stay.start})|(?:{stay.end})").with_columns(change=change)
    instants = edges.group_by(ID, TIME, maintain_order=True).agg(pl.col("change").sum())
    open_stays = pl.col("change").cum_sum()
    is_unpaired = (open_stays.min() < 0) | (open_stays.max() > 1) | (open_stays.last() != 0)
    return instants.group_by(ID).agg(is_unpaired=is_unpaired).filter("is_unpaired")["subject_id"]


def _subjects_with_unmatched_ends(events: pl.DataFrame) -> pl.Series:
    """Return the subjects in whom many codes such as TIMELINE_START or INFUSION_END//x lack their opposite."""
    counts = events_with_role(events, _START_OR_END).group_by(ID, CODE).len()
    sign = pl.when(CODE.str.extract(_START_OR_END) == "START").then(1).otherwise(-1)
    stem = CODE.str.replace(_START_OR_END + ".*", "")  # TIMELINE or INFUSION
    stems = counts.group_by(ID, stem=stem).agg(
        pl.col("len").sum(), starts_less_ends=(pl.col("len").cast(pl.Int64) * sign).sum()
    )
    shares = stems.group_by(ID).agg(unmatched=pl.col("starts_less_ends").abs().sum() / pl.col("len").sum())
    return shares.filter(pl.col("unmatched") > _MAX_UNMATCHED_SHARE)["subject_id"]


def _event_glitches() -> dict[str, pl.Expr]:
    """Return, by name, the test for each glitch that one event shows, given its code's rules and its subject."""
    female = pl.col("female")
    male = pl.col("male")
    is_for_other_sex = (pl.col("women_only") & male) | (pl.col("men_only") & female)
    is_out_of_range = (VALUE < pl.col("min_value")) | (VALUE > pl.col("max_value"))
    return {
        BEFORE_BIRTH: TIME < pl.col("birth"),
        AFTER_DEATH: TIME > pl.col("death") + _DEATH_GRACE,
        TWO_SEXES: female & male,
        "demographics in mid-timeline": pl.col("is_demographic") & (TIME > pl.col("start")),
        OTHER_SEX: (female != male) & is_for_other_sex,
        OTHER_AGE: (AGE < pl.col("min_age")) | (AGE > pl.col("max_age")),
        IMPOSSIBLE_VALUES: is_out_of_range | (pl.col("takes_no_value") & VALUE.is_not_null()),
    }


def find_glitches(events: pl.DataFrame, code_stats: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id and one Boolean column for each glitch, for a batch of whole, sorted subjects."""
    subjects = demographics(events, profile).join(record_starts(events, profile).select(ID, "start"), on="subject_id")
    event_glitches = _event_glitches()
    once_only = ("is_birth", "is_death", "is_sex")
    flags = (
        events.lazy()
        .join(_code_rules(events, code_stats, profile).lazy(), on="code")
        .join(subjects.lazy(), on="subject_id")
        .select(ID, *once_only, **event_glitches)
        .group_by(ID)
        .agg(pl.col(list(event_glitches)).any(), pl.col(once_only).sum())
        .with_columns((pl.max_horizontal(once_only) > 1).alias("repeated birth, death or sex"))
        .drop(once_only)
        .collect()
    )
    ids_by_glitch = {
        _UNPAIRED_STAYS.format(name): _subjects_with_unpaired_stay(events, stay) for name, stay in profile.stays.items()
    }
    ids_by_glitch["unmatched starts and ends"] = _subjects_with_unmatched_ends(events)
    return flags.with_columns(ID.is_in(ids.implode()).alias(name) for name, ids in ids_by_glitch.items()).sort(ID)


def _glitches_of_cohort(cohort: Cohort, evidence: Evidence) -> pl.DataFrame:
    batches = cohort.batches(AUDIT_BATCH_EVENTS)
    return pl.concat(find_glitches(events, evidence.code_stats, evidence.profile) for events in batches)


def glitch_verdict(synthetic: Rate, real: Rate, level: float, policy: Policy) -> Verdict:
    """Judge the share of synthetic patients with a glitch, less the share of real ones."""
    excess = compare_rates(difference, synthetic, real, level)
    # What is released is this very cohort, so for the upper bound only the real share is uncertain.
    excess_of_this_cohort = compare_rates(lambda _, baseline: synthetic.share - baseline, synthetic, real, level)
    synthetic_count = round(synthetic.share * synthetic.size)
    real_count = round(real.share * real.size)
    return verdict_by_limits(
        excess._replace(high=excess_of_this_cohort.high),
        policy.max_glitch_excess,
        policy.max_glitch_excess_bound,
        significant=excess_p(synthetic_count, round(synthetic.size), real_count, round(real.size)) < level,
    )


def _baseline_split(glitch: str) -> str:
    """Return the split that gives a glitch's real rate. A rule learned from the training people fits them too well."""
    return HELD_OUT if glitch in _LEARNED else TRAIN


def _more_patients_remedy(glitch: str, synthetic: Rate, real: Rate, policy: Policy) -> str:
    """Advise how many synthetic patients, and how many real ones, would settle a glitch's check."""
    growth = growth_needed(difference, synthetic, real, policy.max_glitch_excess_bound)
    patients = round_up(max(growth * synthetic.size, policy.min_non_members))
    people = round_up(max(growth * real.size, policy.min_non_members))
    return (
        f"Sample about {patients:,} patients. "
        f"If that does not settle it, it takes about {people:,} in `{_baseline_split(glitch)}`."
    )


def _check_glitch(glitch: str, has_glitch: pl.Series, real: pl.DataFrame, tests: int, policy: Policy) -> Check:
    """Compare the synthetic patients that have one of `tests` glitches with the real subjects that do.

    `has_glitch` has an entry for each synthetic patient. `real` is as `_real_glitches` returns it.
    """
    baseline = real.filter("comparable", split=_baseline_split(glitch))
    synthetic_count = int(has_glitch.sum())
    real_count = int(baseline[glitch].sum())
    synthetic_rate = Rate(synthetic_count / len(has_glitch), len(has_glitch))
    real_rate = Rate(real_count / max(baseline.height, 1), baseline.height)
    people = baseline["person"].n_unique()
    has_baseline = people >= min_reported_count(policy)

    if glitch in _ZERO_TOLERANCE and not real.filter(split=TRAIN)[glitch].any():
        verdict = fail_if(synthetic_count)
    elif has_baseline:
        verdict = glitch_verdict(synthetic_rate, real_rate, policy.level(tests), policy)
    else:  # the real share may be anything, down to none
        verdict = inconclusive_if(synthetic_rate.share > min(policy.max_glitch_excess, policy.max_glitch_excess_bound))

    figures = {"synthetic": share_in_words(synthetic_count, len(has_glitch), policy), "real": "too few people"}
    if has_baseline:
        affected = baseline.filter(glitch)["person"].n_unique()
        figures["real"] = share_in_words(real_count, baseline.height, policy, (affected, people - affected))
    finding = f"Synthetic patients: {figures['synthetic']}. Real patients: {figures['real']}."
    remedy = ""
    if verdict is Verdict.FAIL:
        remedy = "The generator writes malformed records. Sample at temperature 1 or below, or train for longer."
    elif verdict is Verdict.INCONCLUSIVE:
        remedy = _more_patients_remedy(glitch, synthetic_rate, real_rate, policy)
    return Check(glitch, CheckGroup.GLITCHES, verdict, finding, remedy, figures)


def _untestable_glitches(code_stats: pl.DataFrame, profile: Profile) -> dict[str, str]:
    """Return, with the reason, the glitches that rest on a kind of code that the real data lacks."""
    roles_needed = {
        BEFORE_BIRTH: {"birth": profile.birth},
        AFTER_DEATH: {"death": profile.death},
        TWO_SEXES: {"female": profile.female, "male": profile.male},
        OTHER_SEX: {"female": profile.female, "male": profile.male},
    }
    for name, stay in profile.stays.items():
        roles_needed[_UNPAIRED_STAYS.format(name)] = {f"the start of {name} stays": stay.start}
    return {
        glitch: f"No code in the real data is known to mean {meaning}."
        for glitch, roles in roles_needed.items()
        for meaning, role in roles.items()
        if code_stats.filter(has_role(role)).is_empty()
    }


def _carriers_with_glitch(evidence: Evidence, glitch: str) -> pl.DataFrame:
    """Give the carriers one of the `_ZERO_TOLERANCE` glitches. The real data must have the codes for it."""
    profile = evidence.profile

    def code_for(role: str) -> str:
        return str(evidence.code_stats.filter(has_role(role))["code"][0])

    if glitch == TWO_SEXES:
        return canaries.with_both_sexes(evidence.carriers, code_for(profile.female), code_for(profile.male))
    dated_carriers = evidence.carriers.filter(TIME.is_not_null().any().over(ID))
    if glitch == BEFORE_BIRTH:
        return canaries.with_late_birth(dated_carriers, code_for(profile.birth))
    return canaries.with_early_death(dated_carriers, code_for(profile.death))


def _check_glitch_control(evidence: Evidence, glitch: str, real: pl.DataFrame, tests: int) -> Check:
    """Give the carriers a glitch, and confirm that its check fails them."""
    name = f"planted glitch: {glitch}"
    untestable = _untestable_glitches(evidence.code_stats, evidence.profile)
    if glitch in untestable:
        return not_tested(name, CheckGroup.CONTROLS, untestable[glitch])
    carriers = _carriers_with_glitch(evidence, glitch)
    if carriers.is_empty():
        return not_tested(name, CheckGroup.CONTROLS, "The synthetic patients have no dated event to spoil.")
    if real[glitch].sum() >= real.height / 2:
        return not_tested(name, CheckGroup.CONTROLS, "Most real patients have it, so no excess can be planted.")
    has_glitch = find_glitches(sort_events(carriers), evidence.code_stats, evidence.profile)[glitch]
    return positive_control(name, _check_glitch(glitch, has_glitch, real, tests, evidence.policy))


def _real_glitches(evidence: Evidence) -> pl.DataFrame:
    """Return the glitches of each subject of the members and non-members, with `person`, `split` and `comparable`."""
    cohort = evidence.real.split(TRAIN, HELD_OUT)
    return (
        _glitches_of_cohort(cohort, evidence)
        .join(cohort.subjects.select(ID, "person", "split"), on="subject_id")
        .join(evidence.subjects.select(ID, "comparable"), on="subject_id")
    )


def check_glitches(evidence: Evidence) -> list[Check]:
    """Return a check for each glitch, and then the positive controls."""
    real = _real_glitches(evidence)
    synthetic = _glitches_of_cohort(evidence.synthetic, evidence)
    glitches = synthetic.drop("subject_id").columns
    untestable = _untestable_glitches(evidence.code_stats, evidence.profile)
    checks = []
    for glitch in glitches:
        if glitch in untestable and not synthetic[glitch].any():
            checks.append(not_tested(glitch, CheckGroup.GLITCHES, untestable[glitch]))
        else:
            checks.append(_check_glitch(glitch, synthetic[glitch], real, len(glitches), evidence.policy))
    return checks + [_check_glitch_control(evidence, glitch, real, len(glitches)) for glitch in _ZERO_TOLERANCE]
