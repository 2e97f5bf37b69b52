"""`federate summarise`: a site describes its codes and values, with small counts suppressed, for a shared tokenizer."""

import logging
from pathlib import Path

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.federate.synthesis.site_summary import SiteSummary
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.prepare.resolve_options import resolve_training, restore_codes_on_refusal
from synthehr.generate.settings import Training
from synthehr.messages import require_vacant, validate_site_name, write_message
from synthehr.privacy.counts import SmallCellSuppression
from synthehr.run.folder import open_run
from synthehr.timeline.summary.summarise import Summary, summarise

log = logging.getLogger(__name__)


def summarise_site(
    site: str, out: str | Path, run: str | Path = DEFAULT_RUN, training: Training | None = None
) -> Summary:
    """Take the site's data into its run, and write a summary that may leave the site.

    `training` names the data and how to prepare it. The run keeps that, so the generator is trained on the same people.
    """
    site = validate_site_name(site)
    out = require_vacant(out)
    with open_run(run, create=True) as opened:
        earlier_options = opened.manifest().options
        resolve_training(opened, training or Training(), seed=0)
        manifest = opened.manifest()
        if manifest.options.epsilon is not None:
            raise InputError(
                f"A summary would lie outside the privacy budget of {opened.path}; use a new --run folder."
            )
        if manifest.demo:
            log.warning("This run uses the built-in simulated hospital. Pass --data for your own.")
        mechanism = SmallCellSuppression(min_people=manifest.options.min_people)
        with restore_codes_on_refusal(opened, earlier_options):
            train = screened(open_cohort(opened.real), screen_identifiers(opened)).split(TRAIN)
        summary = summarise(train, opened.profile(), mechanism, opened.private)
        opened.record(site=site)
    write_message(out, SiteSummary(site, summary))
    return summary
