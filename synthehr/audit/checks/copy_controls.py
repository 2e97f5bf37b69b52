"""Describe which leaks of copies the audit would have found."""

from collections.abc import Mapping
from typing import Any

from synthehr.audit.checks import copies


def describe_copy_sensitivity(found: Mapping[str, Any]) -> list[str]:
    return copies.smallest_copies(found)
