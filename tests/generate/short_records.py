"""A cohort of very short records, and a run trained on it.

Sampling takes about as long as the longest timeline, so tests that need no realistic patients are far quicker on these.
"""

from synthehr.cohort.write import write_cohort
from synthehr.generate.settings import Training
from synthehr.pipeline.generate import train_generator
from tests.records import frame

CONDITION = "ASTHMA"


def write_short_records(folder, patients):
    """Write MEDS patients aged 30 to 88. Half are women, a third have CONDITION and two fifths die."""

    def record(n):
        age = 30 + n % 59
        events = [(None, f"GENDER//{'FM'[n % 2]}"), (-24 * 366 * age, "MEDS_BIRTH"), (0, "VISIT"), (1, "LAB", n % 7)]
        if n % 3 == 0:
            events.append((2, CONDITION))
        if n % 5 < 2:
            events.append((3, "MEDS_DEATH"))
        return events

    write_cohort(folder, [frame(*map(record, range(patients)))], {})
    return folder


def train_on_short_records(folder):
    """Write 600 short records to `folder / "meds"`, train briefly on them, and return the run's path."""
    data = write_short_records(folder / "meds", 600)
    training = Training(data=data, condition_on=[CONDITION], size=1, train_minutes=0.02)
    train_generator(folder / "run", training, device="cpu")
    return folder / "run"
