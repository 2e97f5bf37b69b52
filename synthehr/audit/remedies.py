"""Advise only what the run would accept. A check words its remedy for an ordinary run, which can be retrained."""

import re
from collections.abc import Iterable
from dataclasses import replace

from synthehr.audit.verdict import Check
from synthehr.run.manifest import Manifest

RETRAIN = "Train a new model (`synthehr train --retrain`): for less time, smaller, or with --epsilon."
_AFTER_PRIVATE = (
    "A private run cannot be trained again: train in a new --run folder, and count the budgets of both, which add up."
)
_AFTER_PACK = "This run uses a pack as it is: ask for a new pack, or train your own model in a new --run folder."
_WITHOUT_EPSILON = "Train a new model (`synthehr train --retrain`): for less time, or smaller."
_SENTENCE_END = re.compile(r"(?<=\.) ")


def _without_retraining(remedy: str, instead: str) -> str:
    """Replace the sentences that advise --retrain."""
    kept = [sentence for sentence in _SENTENCE_END.split(remedy) if "--retrain" not in sentence]
    return " ".join([*kept, instead]) if "--retrain" in remedy else remedy


def adapt_remedy(manifest: Manifest, remedy: str) -> str:
    if manifest.privacy:
        return _without_retraining(remedy, _AFTER_PRIVATE)
    if manifest.options.generator:
        return _without_retraining(remedy, _AFTER_PACK)
    options = manifest.options
    borrows = options.tokenizer or options.start_from or options.synthetic
    if manifest.training and (borrows or manifest.has_shared_anything or not manifest.source.private_splits):
        return remedy.replace(RETRAIN, _WITHOUT_EPSILON)
    return remedy


def suited_to(manifest: Manifest, checks: Iterable[Check]) -> list[Check]:
    return [replace(check, remedy=adapt_remedy(manifest, check.remedy)) for check in checks]
