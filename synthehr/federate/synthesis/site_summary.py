"""The summaries from which the coordinator makes one tokenizer for all the sites."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from synthehr.errors import InputError
from synthehr.messages import read_message
from synthehr.timeline.summary.summarise import Summary


@dataclass(frozen=True)
class SiteSummary:
    """The message in which a site sends the summary of its training split."""

    KIND: ClassVar[str] = "SiteSummary"
    site: str
    summary: Summary


def require_distinct_sites(sites: Iterable[str], files: str) -> None:
    """Refuse a list that names a site twice. `files` is what the sites sent, in the plural, for the message."""
    for site, count in Counter(sites).items():
        if count > 1:
            raise InputError(f"Site {site} has two {files} here; give each site's once.")


def read_site_summaries(paths: Sequence[str | Path]) -> list[Summary]:
    """Read one summary from each site, all made under one profile, and return them in the order of the sites' names."""
    messages = [read_message(Path(path), SiteSummary, "summary") for path in paths]
    if not messages:
        raise InputError("Give at least one site's summary.")
    messages.sort(key=lambda message: message.site)
    require_distinct_sites((message.site for message in messages), "summaries")
    first = messages[0]
    for message in messages:
        if not message.summary.profile.agrees_with(first.summary.profile):
            raise InputError(f"Sites {first.site} and {message.site} used different profiles; agree on one --profile.")
    return [message.summary for message in messages]
