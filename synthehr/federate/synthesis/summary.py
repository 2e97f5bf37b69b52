"""Agree on one tokenizer: each site summarises its training split, and the coordinator merges the summaries."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.prepare.resolve_options import resolve_training, restore_codes_on_refusal
from synthehr.generate.settings import Training
from synthehr.messages import read_message, require_vacant, validate_site_name, write_message
from synthehr.privacy.counts import SmallCellSuppression
from synthehr.run.folder import open_run
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import Summary, summarise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteSummary:
    site: str
    summary: Summary


def check_distinct(sites: Iterable[str], what: str) -> None:
    if twice := [site for site, count in Counter(sites).items() if count > 1]:
        raise InputError(f"Site {twice[0]} has two {what} here; give each site's once.")


def summarise_site(
    site: str, out: str | Path, run: str | Path = DEFAULT_RUN, training: Training | None = None
) -> Summary:
    """Take the site's data into its run, and write a summary that may leave the site.

    `training` names the data and how to prepare it. The run keeps that, so the generator is trained on the same people.
    """
    site, out = validate_site_name(site), require_vacant(out)
    with open_run(run, create=True) as opened:
        before = opened.manifest().options
        resolve_training(opened, training or Training(), seed=0)
        manifest = opened.manifest()
        if manifest.options.epsilon is not None:
            raise InputError(
                f"A summary would lie outside the privacy budget of {opened.path}; use a new --run folder."
            )
        if manifest.demo:
            log.warning("This run uses the built-in simulated hospital. Pass --data for your own.")
        gate = SmallCellSuppression(min_people=manifest.options.min_people)
        with restore_codes_on_refusal(opened, before):
            train = screened(open_cohort(opened.real), screen_identifiers(opened)).split(TRAIN)
        summary = summarise(train, opened.profile(), gate, opened.private)
        opened.record(site=site)
    write_message(out, SiteSummary(site, summary))
    return summary


def merge_summaries(summaries: Sequence[str | Path], out: str | Path, condition_on: Sequence[str] = ()) -> Path:
    """Write the tokenizer that all the sites are to train with."""
    out, sites = require_vacant(out), [read_message(Path(path), SiteSummary, "summary") for path in summaries]
    if not sites:
        raise InputError("Give at least one site's summary.")
    sites.sort(key=lambda own: own.site)
    check_distinct((own.site for own in sites), "summaries")
    for own in sites:
        if not own.summary.profile.agrees_with(sites[0].summary.profile):
            raise InputError(f"Sites {sites[0].site} and {own.site} used different profiles; agree on one --profile.")
    tokenizer = tokenizer_from_summaries([own.summary for own in sites], condition_on)
    holders = Counter(code for own in sites for code in own.summary.codes)
    common = sum(count == len(sites) for count in holders.values())
    log.info(f"Vocabulary: {len(holders):,} codes, of which {common:,} are common at every site.")
    tokenizer.save(out)
    return out
