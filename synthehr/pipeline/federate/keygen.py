"""`federate keygen`: a site makes the key with which it joins outcome studies."""

from pathlib import Path

from synthehr.federate.outcome.state import make_private_folder
from synthehr.federate.outcome.transport.keys import ensure_private_key, write_public_key


def make_site_key(site: str | Path) -> Path:
    """Give a site's folder a key, unless it has one. Return the file of its public half, for the coordinator."""
    site_folder = Path(site)
    make_private_folder(site_folder)
    ensure_private_key(site_folder)
    return write_public_key(site_folder)
