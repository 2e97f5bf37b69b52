"""The messages between the coordinator and a site: their types, and how their content is laid out in Flower records.

A message's content holds up to four records:

    "config"   the plan's digest and, in a request to train, the round's number and the total of examples
    "arrays"   one flat vector: the weights or, under secure aggregation, a masked update
    "table"    one entry for each of some sites: keys or secret shares of secure aggregation
    "metrics"  an update's number of examples, or a site's final scores
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from synthehr.federate.outcome.transport.flower import Array, ArrayRecord, ConfigRecord, RecordDict

Records = Mapping[str, Any]  # a message's content, by the name of each record

# Message types. A round is one TRAIN or, under secure aggregation, the next four in turn.
TRAIN = "train"
SETUP = "train.setup"
SHARE_KEYS = "train.share_keys"
COLLECT = "train.collect"
UNMASK = "train.unmask"
EVALUATE = "evaluate"  # the last message, with the final weights

# Keys within the records. Flower's strategies weight an update by its NUM_EXAMPLES.
PLAN_DIGEST = "plan"
ROUND_NUMBER = "server-round"
TOTAL_EXAMPLES = "examples"
NUM_EXAMPLES = "num-examples"

REFUSED = 100  # the error code of a refusal; it lies outside Flower's own


class RequestRefused(Exception):
    """A site will not answer a request, because it is malformed or the answer could expose the site."""


def vector_record(vector: np.ndarray) -> ArrayRecord:
    return ArrayRecord({"vector": Array(vector)})


def read_vector(content: RecordDict) -> np.ndarray:
    return content.array_records["arrays"]["vector"].numpy()


def site_table_record(by_site: Mapping[int, Any]) -> ConfigRecord:
    """Pack a mapping from node ids into a record, whose keys must be strings."""
    return ConfigRecord({str(site): entry for site, entry in by_site.items()})


def read_site_table(content: RecordDict) -> dict[int, Any]:
    return {int(site): entry for site, entry in content.config_records["table"].items()}


def is_valid_weights(vector: np.ndarray, like: np.ndarray) -> bool:
    """Say whether a vector has the shape and dtype of `like`, and only finite numbers."""
    return vector.shape == like.shape and vector.dtype == like.dtype and bool(np.isfinite(vector).all())
