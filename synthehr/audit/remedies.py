"""The advice that many checks share, and its rewording for a run that would refuse it.

A check words its remedy for an ordinary run, which can be trained again.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from synthehr.audit.verdict import Check
from synthehr.run.manifest import Manifest

RETRAIN = "Train a new model (`synthehr train --retrain`): for less time, smaller, or with --epsilon."
NEW_RUN = "Train in a new --run folder"  # a run that has been audited keeps its data and splits

_RETRAIN_WITHOUT_EPSILON = "Train a new model (`synthehr train --retrain`): for less time, or smaller."
_INSTEAD_FOR_DP = (
    "A private run cannot be trained again: train in a new --run folder, and count the budgets of both, which add up."
)
_INSTEAD_FOR_PACK = "This run uses a pack as it is: ask for a new pack, or train your own model in a new --run folder."
_SENTENCE_END = re.compile(r"(?<=\.) ")


def _without_retraining(remedy: str, instead: str) -> str:
    """Drop the sentences that advise --retrain and, if there were any, add `instead` at the end."""
    if "--retrain" not in remedy:
        return remedy
    kept = [sentence for sentence in _SENTENCE_END.split(remedy) if "--retrain" not in sentence]
    return " ".join([*kept, instead])


def adapt_remedy(manifest: Manifest, remedy: str) -> str:
    """Reword a remedy so that it advises --retrain and --epsilon only where the run would accept them."""
    options = manifest.options
    if manifest.privacy:
        return _without_retraining(remedy, _INSTEAD_FOR_DP)
    if options.generator:
        return _without_retraining(remedy, _INSTEAD_FOR_PACK)
    has_external_inputs = options.tokenizer or options.start_from or options.synthetic
    refuses_epsilon = has_external_inputs or manifest.has_shared_anything or not manifest.source.private_splits
    if manifest.training and refuses_epsilon:
        return remedy.replace(RETRAIN, _RETRAIN_WITHOUT_EPSILON)
    return remedy


def with_adapted_remedies(manifest: Manifest, checks: Iterable[Check]) -> list[Check]:
    return [replace(check, remedy=adapt_remedy(manifest, check.remedy)) for check in checks]
