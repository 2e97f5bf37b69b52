"""Check singling out, linkability and attribute inference: choose anonymeter's attacks, and prepare their tables.

The library misleads unless its tables are prepared. Ours hold ranks, with no missing value, date or nullable integer,
and always some continuous columns. Members and non-members are weighed in equal numbers. Secrets are categories, never
regressed.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import polars as pl

from synthehr.audit.checks.anonymeter_attacks import (
    SECRET,
    AttackSuccess,
    AttackTables,
    attribute_inference,
    linkability,
    singling_out,
)
from synthehr.audit.checks.anonymeter_risk import check_risk
from synthehr.audit.checks.power import more_people_remedy
from synthehr.audit.evidence import WITH_CANARIES, WITH_EARLIER, Evidence
from synthehr.audit.features import FEATURES
from synthehr.audit.verdict import (
    TOO_FEW,
    Check,
    CheckGroup,
    Verdict,
    min_reported_count,
    not_tested,
    positive_control,
)

# The most members, and as many non-members, in an attack. More are surer and slower.
_TARGETS = 500
_POSITIVE_CONTROL_TARGETS = 200
_RETRY_TARGETS = 5000  # where `_TARGETS` leave an inference unsettled
_COLUMNS_OF_EACH_KIND = 10  # of the features `mean_N`, and of `count_N`
# The first of these features that varies is a secret, under this name.
_NUMERIC_SECRETS = {"mean_0": "the most measured value", "age": "age", "events": "record length"}

# What runs an attack at a given significance level, or a check that says why it cannot run. Attacks are planned first,
# because the level depends on how many of them can run.
PlannedAttack = Callable[[float], Check] | Check


def _is_used(feature: str) -> bool:
    """Say whether the attacks get a feature: all do but the later of the numbered ones, such as `mean_10`."""
    return not feature[-1].isdigit() or int(feature.split("_")[1]) < _COLUMNS_OF_EACH_KIND


def _with_secret(ranks: pd.DataFrame, features: pl.DataFrame, secret: pl.Expr) -> pd.DataFrame:
    """Add each patient's secret to their ranks, as text, and drop the columns that it is computed from."""
    values = features.select(secret.cast(pl.String).fill_null("")).to_series()
    return ranks.drop(columns=secret.meta.root_names(), errors="ignore").assign(**{SECRET: values.to_numpy()})


class _AttackPlanner:
    """Chooses the attacks on one of the `Evidence`'s synthetic cohorts, named by `release`, and draws their targets."""

    def __init__(self, evidence: Evidence, release: str) -> None:
        self._evidence = evidence
        self._policy = evidence.policy
        self._release = release
        self._real_features = evidence.person_features
        self._released_features = evidence.release_features(release)
        self._targets = evidence.targets(release)
        self._non_members = int(np.sum(self._targets & ~evidence.is_member))

        names = self._real_features.select(FEATURES).columns
        used = list(filter(_is_used, names))
        self._real_ranks = pd.DataFrame(evidence.person_ranks.astype(float), columns=names)[used]
        self._released_ranks = pd.DataFrame(evidence.release_ranks(release).astype(float), columns=names)[used]

    def plans(self) -> Iterator[PlannedAttack]:
        """Yield singling out, linkability, and then the inference of each secret."""
        tables = self._draw_tables()
        for name, attack in (("singling out", singling_out), ("linkability", linkability)):
            if len(tables.members) < min_reported_count(self._policy):
                yield self._inconclusive_for_few_people(self._check_name(name))
            else:
                yield partial(self._run, self._check_name(name), attack, tables)
        yield self._plan_numeric_secret()
        yield self._plan_common_code()
        if self._release != WITH_CANARIES:
            yield self._plan_death()
            for index, prefix in enumerate(self._policy.sensitive_codes):
                yield self._plan_sensitive_code(index, prefix)

    def _check_name(self, attack: str) -> str:
        return f"{attack}, {WITH_EARLIER}" if self._release == WITH_EARLIER else attack

    def _inconclusive_for_few_people(self, name: str) -> Check:
        remedy = more_people_remedy(0, self._non_members, 1, self._policy)
        return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, TOO_FEW, remedy)

    def _draw_tables(self, secret: pl.Expr | None = None, *, everyone: bool = False) -> AttackTables:
        """Draw an attack's targets: for each value of the secret, as many non-members as members who have it.

        With `everyone`, draw all who have it on each side instead, up to `_RETRY_TARGETS` in all. The weights are the
        balanced numbers either way, so that the two sides' rates compare.
        """
        real = self._real_ranks
        released = self._released_ranks
        secret_of_person = np.full(len(real), "")
        if secret is not None:
            real = _with_secret(real, self._real_features, secret)
            released = _with_secret(released, self._released_features, secret)
            secret_of_person = real[SECRET].to_numpy()
        values = sorted(set(secret_of_person))
        most_per_value = (_POSITIVE_CONTROL_TARGETS if self._release == WITH_CANARIES else _TARGETS) // len(values)

        rng = np.random.default_rng(0)
        is_member = self._evidence.is_member
        members: list[int] = []
        non_members: list[int] = []
        weights = {}
        for value in values:
            has_value = self._targets & (secret_of_person == value)
            member_rows = rng.permutation(np.flatnonzero(has_value & is_member))
            non_member_rows = rng.permutation(np.flatnonzero(has_value & ~is_member))
            balanced_size = min(most_per_value, len(member_rows), len(non_member_rows))
            if balanced_size:
                weights[value] = balanced_size
                drawn = _RETRY_TARGETS // len(values) if everyone else balanced_size
                members.extend(member_rows[:drawn])
                non_members.extend(non_member_rows[:drawn])
        return AttackTables(
            real.iloc[members].reset_index(drop=True), real.iloc[non_members].reset_index(drop=True), released, weights
        )

    def _run(
        self, name: str, attack: Callable[[AttackTables], AttackSuccess], tables: AttackTables, level: float
    ) -> Check:
        return check_risk(name, attack(tables), self._non_members, level, self._policy)

    def _run_inference(self, name: str, secret: pl.Expr, tables: AttackTables, level: float) -> Check:
        """Attack a secret, and again on far more people if that settles nothing.

        A secret that is mostly guessed right leaves few misses to compare, so it may take everyone.
        """
        check = self._run(name, attribute_inference, tables, level)
        if check.verdict in (Verdict.PASS, Verdict.FAIL):
            return check
        return self._run(name, attribute_inference, self._draw_tables(secret, everyone=True), level)

    def _plan_inference(self, name: str, secret: pl.Expr) -> PlannedAttack:
        """Plan the attack on a secret, an expression over the features, if enough people differ in it."""
        tables = self._draw_tables(secret)
        if len(tables.members) < min_reported_count(self._policy):
            return self._inconclusive_for_few_people(name)
        if len(tables.weights) == 1:  # only one value of the secret is found on both sides
            why = "It is the same for all members, or for all non-members, so there is nothing to guess."
            return not_tested(name, CheckGroup.ANONYMETER, why)
        return partial(self._run_inference, name, secret, tables)

    def _plan_numeric_secret(self) -> PlannedAttack:
        """Plan the inference of a patient's quartile in the first of the `_NUMERIC_SECRETS` that varies."""
        real = self._real_features
        varying = [feature for feature in _NUMERIC_SECRETS if feature in real.columns and real[feature].n_unique() > 2]
        feature = varying[0] if varying else "events"
        cuts = [real[feature].quantile(share) for share in (0.25, 0.5, 0.75)]
        secret = pl.sum_horizontal(pl.col(feature) > cut for cut in cuts)
        # Where most have the highest value, as with coma scores, all would be in one quartile.
        if cuts[0] == real[feature].max():
            secret = pl.col(feature) < cuts[0]
        return self._plan_inference(self._check_name(f"inference of {_NUMERIC_SECRETS[feature]}"), secret)

    def _plan_common_code(self) -> PlannedAttack:
        """Plan the inference of whether a patient has a common code more often than the median patient."""
        name = self._check_name("inference of a common code")
        real = self._real_features
        if "count_0" not in real.columns:
            why = "The training people have no code besides demographics and sensitive codes."
            return not_tested(name, CheckGroup.ANONYMETER, why)

        def imbalance(secret: pl.Expr) -> float:
            return abs(float(real.select(secret.mean()).item()) - 0.5)

        # Many people have the median count. They go to whichever side splits the people more evenly.
        count = pl.col("count_0")
        median = real["count_0"].median()
        return self._plan_inference(name, min(count > median, count >= median, key=imbalance))

    def _plan_death(self) -> PlannedAttack:
        name = self._check_name("inference of death")
        if not self._released_features["died"].any():
            return not_tested(name, CheckGroup.ANONYMETER, "No released patient dies.")
        return self._plan_inference(name, pl.col("died"))

    def _plan_sensitive_code(self, index: int, prefix: str) -> PlannedAttack:
        """Plan the inference of whether a patient has the policy's sensitive code number `index`, counted from 0."""
        name = self._check_name(f"inference of sensitive code {index + 1}")
        feature = f"has_{index}"
        if _is_misspelt(prefix, self._evidence.code_stats["code"]):
            finding = "No code starts so, but some have it in a later part or in other letter case."
            remedy = "Spell it in the policy's sensitive_codes as the data does, from the start of the code."
            return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy)
        if not self._released_features[feature].any():
            return not_tested(name, CheckGroup.ANONYMETER, "No released patient has this code.")
        # An attack on a few people who have the code would pass whatever the release.
        if self._evidence.too_few_to_compare(self._targets & self._real_features[feature].to_numpy()):
            least = min_reported_count(self._policy)
            finding = f"Fewer than {least} members, or fewer than {least} non-members, have this code."
            remedy = (
                f"Hold out enough people for {least} of them to have it, or leave it out of the data with "
                "--exclude-code."
            )
            return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy)
        return self._plan_inference(name, pl.col(feature))


def _is_misspelt(prefix: str, codes: pl.Series) -> bool:
    """Say whether no code starts with a prefix, though some have it after a slash or in other letter case."""
    nearly_matches = ("/" + codes.str.to_lowercase()).str.contains("/" + prefix.lower(), literal=True)
    return nearly_matches.any() and not codes.str.starts_with(prefix).any()


def _run_attacks(evidence: Evidence, releases: list[str]) -> list[Check]:
    """Run every attack on these releases, corrected for as one family."""
    plans = [plan for release in releases for plan in _AttackPlanner(evidence, release).plans()]
    runnable = [plan for plan in plans if not isinstance(plan, Check)]
    level = evidence.policy.level(len(runnable))
    return [plan if isinstance(plan, Check) else plan(level) for plan in plans]


def check_anonymeter(evidence: Evidence) -> list[Check]:
    """Return a check for each attack on the candidate, alone and with earlier releases."""
    return _run_attacks(evidence, evidence.releases)


def check_anonymeter_controls(evidence: Evidence) -> list[Check]:
    """Confirm that each kind of attack fails a candidate to which some members' own rows were added."""
    on_singling_out, on_linkability, *on_inference = _run_attacks(evidence, [WITH_CANARIES])
    return [
        positive_control("planted members: singling out", on_singling_out),
        positive_control("planted members: linkability", on_linkability),
        positive_control("planted members: inference", *on_inference),
    ]
