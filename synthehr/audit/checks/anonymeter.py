"""Singling out, linkability and attribute inference, by anonymeter (Giomi et al., PoPETs 2023).

The library misleads unless its tables are prepared. Ours hold ranks, with no missing value, date or nullable integer,
and always some continuous columns. Members and non-members are weighed in equal numbers. Secrets are categories, never
regressed. Its queries are never kept.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from anonymeter.evaluators.inference_evaluator import evaluate_inference_guesses
from anonymeter.evaluators.linkability_evaluator import LinkabilityIndexes
from anonymeter.evaluators.singling_out_evaluator import multivariate_singling_out_queries
from sklearn.neighbors import NearestNeighbors

from synthehr.audit.checks.anonymeter_risk import Successes, judge_risk, too_few_holders, too_few_people
from synthehr.audit.evidence import CANDIDATE, PLANTED, Evidence
from synthehr.audit.table import FEATURES
from synthehr.audit.verdict import Check, CheckGroup, Verdict, control, min_reported_count, not_tested
from synthehr.stats.rates import stratified_rate

_TARGETS = 500  # members, and non-members, in each attack
_CONTROL_TARGETS = 200
_MOST_TARGETS = 5000  # of each, where `_TARGETS` leave inference unsettled; more are surer and slower
_COLUMNS_OF_EACH_KIND = 10
_QUERY_COLUMNS = 10  # on fewer, even a full copy scores low
_LINK_NEIGHBOURS = 3
_SECRET = "secret"
_NUMBERS = {"mean_0": "the most measured value", "age": "age", "events": "record length"}  # the first that varies

logging.getLogger("anonymeter").addHandler(logging.NullHandler())  # its warnings quote exact counts

Plan = Check | Callable[[float], Check]  # why an attack cannot run, or what runs it at a given significance level


class Tables(NamedTuple):
    members: pd.DataFrame
    non_members: pd.DataFrame
    released: pd.DataFrame
    weights: dict[str, int]  # by value of the secret: how many of each side a draw of equal numbers holds


def _nearest(targets: pd.DataFrame, released: pd.DataFrame, neighbours: int = 1) -> np.ndarray:
    """Find each target's nearest released rows by Gower's distance, as the library does after seconds of compiling."""
    queries, rows = targets.to_numpy(), released.to_numpy()
    spread = np.ptp(np.concatenate([queries, rows]), axis=0)
    spread[spread == 0] = 1
    search = NearestNeighbors(algorithm="brute", metric="manhattan").fit(rows / spread)
    return np.asarray(search.kneighbors(queries / spread, min(neighbours, len(rows)), return_distance=False))


def _singling_out(tables: Tables) -> Successes:
    """Count the people whom a query that singles out one released patient singles out too."""
    columns, size = list(tables.released.columns), len(tables.members)
    # Queries are spent on the released rows that are nearest to some target, or a large release would dilute them.
    nearest = np.unique(_nearest(pd.concat([tables.members, tables.non_members]), tables.released))
    released = pl.from_pandas(tables.released.iloc[nearest]).unique(maintain_order=True)
    queries = multivariate_singling_out_queries(
        released, 2 * size, min(_QUERY_COLUMNS, len(columns)), 4 * size, np.random.default_rng(0), batch_size=size
    )
    isolated = []
    for table in (tables.members, tables.non_members):
        hits = pl.from_pandas(table).select(query.alias(str(n)) for n, query in enumerate(queries)).to_numpy()
        isolated.append(int(hits[:, hits.sum(axis=0) == 1].any(axis=1).sum()) if queries else 0)
    distinct = len(tables.released.drop_duplicates())
    return Successes.counted(size, *isolated)._replace(queried=min(distinct, len(queries)))


def _linkability(tables: Tables) -> Successes:
    """Count the people whose two halves are both near one released patient."""
    halves, linked = (tables.released.columns[::2], tables.released.columns[1::2]), []
    for table in (tables.members, tables.non_members):
        nearest = (_nearest(table[half], tables.released[half], _LINK_NEIGHBOURS) for half in halves)
        linked.append(LinkabilityIndexes(*nearest).count_links(_LINK_NEIGHBOURS))
    return Successes.counted(len(tables.members), *linked)


def _inference(tables: Tables) -> Successes:
    """Count the people whose secret is that of the nearest released patient.

    Each value of the secret weighs as it does in a draw of equal numbers, however many people the tables hold.
    """
    clues = tables.released.drop(columns=_SECRET)
    tallies = []
    for table in (tables.members, tables.non_members):
        rows = _nearest(table.drop(columns=_SECRET), clues)[:, 0]
        guesses = tables.released[_SECRET].iloc[rows].set_axis(table.index)
        right = pd.Series(evaluate_inference_guesses(guesses, table[_SECRET], regression=False), table.index)
        tallies.append(right.groupby(table[_SECRET]).agg(["sum", "size"]).to_numpy().T)  # hits and people, by value
    weights = np.array([tables.weights[value] for value in sorted(tables.weights)])
    members, non_members = (stratified_rate(hits, people, weights) for hits, people in tallies)
    return Successes(int(weights.sum()), members, non_members)


class Attacker:
    """Prepares the tables for the attacks on one release."""

    def __init__(self, evidence: Evidence, release: str) -> None:
        self._evidence, self._release = evidence, release
        self._real, self._released = evidence.person_table, evidence.release_table(release)
        self._targets = evidence.targets(release)
        self._non_members = int(np.sum(self._targets & ~evidence.mask("member")))
        names = self._real.select(FEATURES).columns
        wanted = [name for name in names if not name[-1].isdigit() or int(name.split("_")[1]) < _COLUMNS_OF_EACH_KIND]
        self._ranks = [
            pd.DataFrame(ranks.astype(float), columns=names)[wanted]
            for ranks in (evidence.person_ranks, evidence.release_ranks(release))
        ]

    def _tables(self, secret: pl.Expr | None = None, *, everyone: bool = False) -> Tables:
        """Draw equal numbers of members and non-members, and equal numbers of each with every value of the secret.

        With `everyone`, draw as many as there are of each instead, up to `_MOST_TARGETS`.
        """
        real, released = self._ranks
        if secret is not None:
            told = [t.select(secret.cast(pl.String).fill_null("")).to_series() for t in (self._real, self._released)]
            real, released = (
                ranks.drop(columns=secret.meta.root_names(), errors="ignore").assign(**{_SECRET: values.to_numpy()})
                for ranks, values in zip(self._ranks, told, strict=True)
            )
        classes = real[_SECRET].to_numpy() if secret is not None else np.full(len(real), "")
        rng = np.random.default_rng(0)
        member, targets = self._evidence.mask("member"), self._targets
        most = (_CONTROL_TARGETS if self._release == PLANTED else _TARGETS) // len(set(classes))
        members: list[int] = []
        non_members: list[int] = []
        weights = {}
        for value in sorted(set(classes)):
            sides = [rng.permutation(np.flatnonzero(targets & side & (classes == value))) for side in (member, ~member)]
            if size := min(most, *map(len, sides)):
                weights[value] = size
                drawn = _MOST_TARGETS // len(set(classes)) if everyone else size
                members.extend(sides[0][:drawn])
                non_members.extend(sides[1][:drawn])
        return Tables(
            real.iloc[members].reset_index(drop=True), real.iloc[non_members].reset_index(drop=True), released, weights
        )

    def _imbalance(self, secret: pl.Expr) -> float:
        return abs(float(self._real.select(secret.mean()).item()) - 0.5)

    def _judge(self, name: str, attack: Callable[[Tables], Successes], tables: Tables, level: float) -> Check:
        return judge_risk(name, attack(tables), self._non_members, level, self._evidence.policy)

    def _infer(self, name: str, secret: pl.Expr, tables: Tables, level: float) -> Check:
        """Attack a secret. One that is mostly guessed right leaves few misses to compare, so it may take everyone."""
        check = self._judge(name, _inference, tables, level)
        if check.verdict in (Verdict.PASS, Verdict.FAIL):
            return check
        return self._judge(name, _inference, self._tables(secret, everyone=True), level)

    def _title(self, name: str) -> str:
        return name if self._release in (CANDIDATE, PLANTED) else f"{name}, {self._release}"

    def _plan_inference(self, name: str, secret: pl.Expr | str, *, sensitive: bool = False) -> Plan:
        """Plan the attack on a secret. A text in its place says why there is none."""
        title, policy = self._title(f"inference of {name}"), self._evidence.policy
        if isinstance(secret, str):
            return not_tested(title, CheckGroup.ANONYMETER, secret)
        # An attack on a few people who have a sensitive code would pass whatever the release.
        if sensitive and self._evidence.too_few(self._targets & self._real.select(secret).to_series().to_numpy()):
            return too_few_holders(title, policy)
        tables = self._tables(secret)
        if len(tables.members) < min_reported_count(policy):
            return too_few_people(title, self._non_members, policy)
        if len(tables.weights) == 1:
            why = "It is the same for all members, or for all non-members, so there is nothing to guess."
            return not_tested(title, CheckGroup.ANONYMETER, why)
        return partial(self._infer, title, secret, tables)

    def _secrets(self) -> Iterator[tuple[str, pl.Expr | str]]:
        """Yield each secret that we choose ourselves, or why the data has no such secret."""
        varied = [name for name in _NUMBERS if name in self._real.columns and self._real[name].n_unique() > 2]
        number = next(iter(varied), "events")
        cuts = [self._real[number].quantile(share) for share in (0.25, 0.5, 0.75)]
        quartile = pl.sum_horizontal(pl.col(number) > cut for cut in cuts)
        at_ceiling = cuts[0] == self._real[number].max()  # as most coma scores are, which leaves one quartile
        yield _NUMBERS[number], pl.col(number) < cuts[0] if at_ceiling else quartile
        if "count_0" in self._real.columns:
            count, middle = pl.col("count_0"), self._real["count_0"].median()
            yield "a common code", min(count > middle, count >= middle, key=self._imbalance)
        else:
            yield "a common code", "The training people have no code besides demographics and sensitive codes."
        if self._release != PLANTED:
            yield "death", pl.col("died") if self._released["died"].any() else "No released patient dies."

    def _plan_sensitive(self, index: int, prefix: str) -> Plan:
        """Plan the attack on a sensitive code. One that the policy spells otherwise than the data must not pass."""
        name, column = f"sensitive code {index + 1}", f"has_{index}"
        codes = self._evidence.codebook["code"]
        spelled_otherwise = ("/" + codes.str.to_lowercase()).str.contains("/" + prefix.lower(), literal=True)
        if spelled_otherwise.any() and not codes.str.starts_with(prefix).any():
            finding = "No code starts so, but some have it in a later part or in other letter case."
            remedy = "Spell it in the policy's sensitive_codes as the data does, from the start of the code."
            return Check(
                self._title(f"inference of {name}"), CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy
            )
        secret = pl.col(column) if self._released[column].any() else "No released patient has this code."
        return self._plan_inference(name, secret, sensitive=True)

    def plans(self) -> Iterator[Plan]:
        """Yield singling out, linkability, and then the inference of each secret."""
        policy, tables = self._evidence.policy, self._tables()
        for name, attack in {"singling out": _singling_out, "linkability": _linkability}.items():
            if len(tables.members) < min_reported_count(policy):
                yield too_few_people(self._title(name), self._non_members, policy)
            else:
                yield partial(self._judge, self._title(name), attack, tables)
        for name, secret in self._secrets():
            yield self._plan_inference(name, secret)
        for index, prefix in enumerate(policy.sensitive_codes if self._release != PLANTED else []):
            yield self._plan_sensitive(index, prefix)


def _checks(evidence: Evidence, releases: list[str]) -> list[Check]:
    plans = [plan for release in releases for plan in Attacker(evidence, release).plans()]
    level = evidence.policy.level(sum(map(callable, plans)))
    return [plan(level) if callable(plan) else plan for plan in plans]


def check_anonymity(evidence: Evidence) -> list[Check]:
    return _checks(evidence, evidence.releases)


def control_anonymity(evidence: Evidence) -> list[Check]:
    singling_out, linkability, *inference = _checks(evidence, [PLANTED])
    return [
        control("planted members: singling out", singling_out),
        control("planted members: linkability", linkability),
        control("planted members: inference", *inference),
    ]
