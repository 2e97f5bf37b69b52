"""`federate merge`: the coordinator makes one tokenizer from the sites' summaries."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from synthehr.federate.synthesis.site_summary import read_site_summaries
from synthehr.messages import require_vacant
from synthehr.timeline.summary.merge import tokenizer_from_summaries

log = logging.getLogger(__name__)


def merge_summaries(summaries: Sequence[str | Path], out: str | Path, condition_on: Sequence[str] = ()) -> Path:
    """Write the tokenizer that all the sites are to train with."""
    out = require_vacant(out)
    site_summaries = read_site_summaries(summaries)
    tokenizer = tokenizer_from_summaries(site_summaries, condition_on)
    sites_with_code = Counter(code for summary in site_summaries for code in summary.codes)
    codes_at_every_site = sum(sites == len(site_summaries) for sites in sites_with_code.values())
    log.info(f"Vocabulary: {len(sites_with_code):,} codes, of which {codes_at_every_site:,} are common at every site.")
    tokenizer.save(out)
    return out
