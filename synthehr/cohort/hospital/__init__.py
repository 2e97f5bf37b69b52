"""A simulated hospital whose risk structure is known. No record in it belongs to a real person.

A record opens with a clinic visit that lists chronic conditions. Episodes of acute illness follow. One hidden number,
an episode's severity, drives its vital signs, labs, admission, intensive care, length of stay and death.
"""

from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.hospital import codes
from synthehr.cohort.hospital.simulator import HospitalSimulator
from synthehr.cohort.read import SPLITS
from synthehr.cohort.write import write_cohort

# The known truth.
DIABETES = codes.DIAGNOSIS + "E11"
DIABETES_SHARE = codes.TYPE_2_DIABETES.share
GLUCOSE = codes.GLUCOSE.code
DIABETES_GLUCOSE_RISE = codes.DIABETES_GLUCOSE_RISE
KIDNEY_DISEASE = codes.DIAGNOSIS + "N18"
CREATININE = codes.CREATININE.code
KIDNEY_DISEASE_CREATININE_RISE = codes.KIDNEY_DISEASE_CREATININE_RISE
ONE_SEX_CODES = {
    code: f"GENDER//{condition.sexes}"
    for condition in codes.CONDITIONS
    if condition.sexes != codes.BOTH_SEXES
    for code in (codes.DRUG + condition.drug, *condition.diagnosis_codes)
}
RARE_CODES = codes.RARE_CODES

_SHARD_PATIENTS = 20_000
_SPLIT_EDGES = (0.7, 0.8)  # train, tuning and held_out, as cumulative shares


def simulate(patients: int = 4000, seed: int = 0, first_id: int = 1) -> pl.DataFrame:
    """Return the sorted events of this many patients. Vary `seed` and `first_id` to build a large cohort in parts."""
    simulator = HospitalSimulator(patients, seed)
    simulator.run()
    return simulator.events(first_id)


def write_hospital(root: Path, patients: int = 4000, seed: int = 0) -> None:
    """Write the simulated hospital as MEDS, with 70% of patients in train, 10% in tuning and 20% in held_out."""
    quantile = np.random.default_rng(seed).permutation(patients) / patients
    split = np.array(SPLITS)[np.digitize(quantile, _SPLIT_EDGES)]
    splits = pl.DataFrame({"subject_id": np.arange(1, patients + 1), "split": split})
    # The shift keeps a shard's seed apart from those of other cohorts.
    shards = (
        simulate(min(_SHARD_PATIENTS, patients - done), seed=seed + (done << 32), first_id=done + 1)
        for done in range(0, patients, _SHARD_PATIENTS)
    )
    metadata = {"dataset_name": "synthehr simulated hospital", "synthehr": {"simulated": True, "seed": seed}}
    write_cohort(Path(root), shards, metadata, codes.descriptions(), splits)
