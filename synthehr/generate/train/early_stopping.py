"""Set the limits that end a training before it memorises its patients."""

from typing import NamedTuple

import numpy as np

from synthehr.generate.train.next_event import MAX_EPOCHS
from synthehr.model.likelihood import MAX_GAIN_AUC, MAX_SHARED_GAIN_AUC

# One epoch is allowed for each so many patients. More epochs fit better, and expose members more.
_PATIENTS_PER_EPOCH = 400
_MIN_EPOCHS = 5
_PATIENTS_PER_EPOCH_IF_SHARED = 600
_MIN_EPOCHS_IF_SHARED = 1

# The watch's AUC is noisy and is checked a dozen times, so a limit nearer 0.5 than this would end sound trainings at
# their start.
_MIN_STANDARD_ERRORS = 3
_WATCHED_PATIENTS = 500  # of each split: `MemorisationWatch` scores at least this many, where there are so many


class EarlyStoppingLimits(NamedTuple):
    epochs: float
    gain_auc: float  # `MemorisationWatch` ends the training once it tells members from others better than this


def early_stopping_limits(train_patients: int, tuning_patients: int, shared: bool) -> EarlyStoppingLimits:
    """Return the limits for a cohort of this size. Both are stricter for weights that are to be `shared`.

    A small cohort is memorised within a few epochs, and gives too noisy an AUC to show it, so the limit on epochs does
    most of the work.
    """
    if not shared:
        epochs = np.clip(train_patients / _PATIENTS_PER_EPOCH, _MIN_EPOCHS, MAX_EPOCHS)
        return EarlyStoppingLimits(float(epochs), MAX_GAIN_AUC)
    epochs = np.clip(train_patients / _PATIENTS_PER_EPOCH_IF_SHARED, _MIN_EPOCHS_IF_SHARED, MAX_EPOCHS)
    # With no leak, the AUC between two groups of n has a standard error of 1 / sqrt(6 n).
    watched = min(tuning_patients, _WATCHED_PATIENTS)
    noise_margin = _MIN_STANDARD_ERRORS / np.sqrt(6 * watched)
    return EarlyStoppingLimits(float(epochs), max(MAX_SHARED_GAIN_AUC, 0.5 + noise_margin))
