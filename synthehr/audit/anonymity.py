"""Singling out, linkability and attribute inference, by anonymeter (Giomi et al., PoPETs 2023).

The library misleads unless its tables are prepared. Ours hold ranks, with no missing value, date or nullable integer,
and always some continuous columns. Members and non-members come in equal numbers and all are attacked, so the library's
own unseeded sampling only reorders them. Secrets are categories, never regressed. Its queries are never kept.
"""

import logging
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from anonymeter.evaluators import InferenceEvaluator
from anonymeter.evaluators.linkability_evaluator import LinkabilityIndexes
from anonymeter.evaluators.singling_out_evaluator import multivariate_singling_out_queries
from anonymeter.stats.confidence import EvaluationResults
from sklearn.neighbors import NearestNeighbors

from synthehr.audit.attack import RETRAIN
from synthehr.audit.evidence import CANDIDATE, PLANTED, Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.statistics import excess_p
from synthehr.audit.table import FEATURES
from synthehr.audit.verdict import TOO_FEW, Check, Group, Verdict, control, fail_if, share_in_words, smallest_count

_TARGETS = 500  # members, and non-members, in each attack
_CONTROL_TARGETS = 200
_COLUMNS_OF_EACH_KIND = 10
_QUERY_COLUMNS = 10  # on fewer, even a full copy scores low
_LINK_NEIGHBOURS = 3
_SECRET = "secret"
_MORE_PEOPLE = "Hold out more people, or leave a sensitive code that few have out of the data with --exclude-code."
_NUMBERS = {"mean_0": "the most measured value", "age": "age", "events": "record length"}  # the first that varies

logging.getLogger("anonymeter").addHandler(logging.NullHandler())  # its warnings quote exact counts


class Tables(NamedTuple):
    members: pd.DataFrame
    non_members: pd.DataFrame
    released: pd.DataFrame


def _nearest(targets: pd.DataFrame, released: pd.DataFrame, neighbours: int = 1) -> np.ndarray:
    """Find each target's nearest released rows by Gower's distance, as the library does after seconds of compiling."""
    queries, rows = targets.to_numpy(), released.to_numpy()
    spread = np.ptp(np.concatenate([queries, rows]), axis=0)
    spread[spread == 0] = 1
    search = NearestNeighbors(algorithm="brute", metric="manhattan").fit(rows / spread)
    return np.asarray(search.kneighbors(queries / spread, min(neighbours, len(rows)), return_distance=False))


class _NearestSecret(NamedTuple):
    """The library's `InferencePredictor`: guess the secret of the nearest released row."""

    released: pd.DataFrame

    def predict(self, x: pd.DataFrame) -> pd.Series:
        rows = _nearest(x.drop(columns=_SECRET), self.released.drop(columns=_SECRET))[:, 0]
        return self.released[_SECRET].iloc[rows].set_axis(x.index)


def _singling_out(tables: Tables) -> EvaluationResults:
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
    return EvaluationResults(size, isolated[0], 0, isolated[1])


def _linkability(tables: Tables) -> EvaluationResults:
    """Count the people whose two halves are both near one released patient."""
    halves, linked = (tables.released.columns[::2], tables.released.columns[1::2]), []
    for table in (tables.members, tables.non_members):
        nearest = (_nearest(table[half], tables.released[half], _LINK_NEIGHBOURS) for half in halves)
        linked.append(LinkabilityIndexes(*nearest).count_links(_LINK_NEIGHBOURS))
    return EvaluationResults(len(tables.members), linked[0], 0, linked[1])


def _inference(tables: Tables) -> EvaluationResults:
    members, non_members, released = tables
    known = [column for column in released.columns if column != _SECRET]
    attack = InferenceEvaluator(
        members, released, known, _SECRET, False, len(members), non_members, _NearestSecret(released)
    )
    return attack.evaluate().results()


class Attacker:
    """Prepares the tables for the attacks on one release."""

    def __init__(self, evidence: Evidence, release: str) -> None:
        self._evidence, self._release = evidence, release
        self._real, self._released = evidence.person_table, evidence.release_table(release)
        names = self._real.select(FEATURES).columns
        wanted = [name for name in names if not name[-1].isdigit() or int(name.split("_")[1]) < _COLUMNS_OF_EACH_KIND]
        self._ranks = [
            pd.DataFrame(ranks.astype(float), columns=names)[wanted]
            for ranks in (evidence.person_ranks, evidence.release_ranks(release))
        ]

    def _tables(self, secret: pl.Expr | None = None) -> Tables | None:
        """Draw equal numbers of members and non-members, and equal numbers of each with every value of the secret."""
        real, released = self._ranks
        if secret is not None:
            told = [t.select(secret.cast(pl.String).fill_null("")).to_series() for t in (self._real, self._released)]
            real, released = (
                ranks.drop(columns=secret.meta.root_names(), errors="ignore").assign(**{_SECRET: values.to_numpy()})
                for ranks, values in zip(self._ranks, told, strict=True)
            )
        classes = real[_SECRET].to_numpy() if secret is not None else np.zeros(len(real))
        rng = np.random.default_rng(0)
        member, targets = self._evidence.mask("member"), self._evidence.targets(self._release)
        most = (_CONTROL_TARGETS if self._release == PLANTED else _TARGETS) // len(set(classes))
        members: list[int] = []
        non_members: list[int] = []
        for value in sorted(set(classes)):
            sides = [rng.permutation(np.flatnonzero(targets & side & (classes == value))) for side in (member, ~member)]
            size = min(most, *map(len, sides))
            members.extend(sides[0][:size])
            non_members.extend(sides[1][:size])
        if len(members) < smallest_count(self._evidence.policy):
            return None
        return Tables(
            real.iloc[members].reset_index(drop=True), real.iloc[non_members].reset_index(drop=True), released
        )

    def _secrets(self) -> Iterator[tuple[str, pl.Expr]]:
        varied = [name for name in _NUMBERS if name in self._real.columns and self._real[name].n_unique() > 2]
        number = next(iter(varied), "events")
        cuts = [self._real[number].quantile(share) for share in (0.25, 0.5, 0.75)]
        yield _NUMBERS[number], pl.sum_horizontal(pl.col(number) > cut for cut in cuts)
        if "count_0" in self._real.columns:
            count, middle = pl.col("count_0"), self._real["count_0"].median()
            yield "a common code", min(count > middle, count >= middle, key=self._imbalance)
        if self._release != PLANTED and self._released["died"].any():
            yield "death", pl.col("died")

    def _imbalance(self, secret: pl.Expr) -> float:
        return abs(float(self._real.select(secret.mean()).item()) - 0.5)

    def _sensitive(self) -> Iterator[tuple[str, Tables | None]]:
        """An attack on a few people who have a code would pass whatever the release, so it counts as not run."""
        for index in range(len(self._evidence.policy.sensitive_codes) if self._release != PLANTED else 0):
            if self._released[name := f"has_{index}"].any():
                holders = self._evidence.targets(self._release) & self._real[name].to_numpy()
                tables = None if self._evidence.too_few(holders) else self._tables(pl.col(name))
                yield f"sensitive code {index + 1}", tables

    def run(self) -> dict[str, EvaluationResults | None]:
        with warnings.catch_warnings(action="ignore"):  # it warns whenever an attack fails, which is what we hope for
            tables = self._tables()
            results = {"singling out": tables and _singling_out(tables), "linkability": tables and _linkability(tables)}
            for name, tables in (
                *((name, self._tables(secret)) for name, secret in self._secrets()),
                *self._sensitive(),
            ):
                if tables is None or tables.members[_SECRET].nunique() > 1:  # what everyone shares is no secret
                    results[f"inference of {name}"] = tables and _inference(tables)
        return results


def _judge(name: str, results: EvaluationResults | None, tests: int, policy: Policy) -> Check:
    if results is None:
        return Check(name, Group.ANONYMETER, Verdict.INCONCLUSIVE, TOO_FEW, _MORE_PEOPLE)
    size, hits, chance = results.n_attacks_ori, int(results.n_success), int(results.n_control)
    risk = results.risk()
    # The library's interval narrows when an attack is lucky, so significance is Fisher's.
    failed = risk.value > policy.max_risk and excess_p(hits, size, chance, size) < policy.level(tests)
    shares = {"members": share_in_words(hits, size, policy), "non_members": share_in_words(chance, size, policy)}
    shown = not any("fewer" in share for share in shares.values())
    interval = dict(zip(("value", "low", "high"), (round(float(x), 2) for x in (risk.value, *risk.ci)), strict=True))
    finding = f"Works on members: {shares['members']}. On non-members: {shares['non_members']}."
    return Check(
        name, Group.ANONYMETER, fail_if(failed), finding, RETRAIN, shares | {"risk": interval if shown else None}
    )


def _checks(evidence: Evidence, releases: list[str]) -> list[Check]:
    results = {
        name if release in (CANDIDATE, PLANTED) else f"{name}, {release}": result
        for release in releases
        for name, result in Attacker(evidence, release).run().items()
    }
    return [_judge(name, result, len(results), evidence.policy) for name, result in results.items()]


def check_anonymity(evidence: Evidence) -> list[Check]:
    return _checks(evidence, evidence.releases)


def control_anonymity(evidence: Evidence) -> list[Check]:
    singling_out, linkability, *inference = _checks(evidence, [PLANTED])
    return [
        control("planted members: singling out", singling_out),
        control("planted members: linkability", linkability),
        control("planted members: inference", *inference),
    ]
