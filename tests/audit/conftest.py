import shutil
from dataclasses import replace

import polars as pl
import pytest

from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, TIME, open_cohort, sort_events
from synthehr.cohort.strata import record_starts
from synthehr.cohort.write import write_cohort
from synthehr.pipeline.audit import audit_cohort
from synthehr.run.folder import open_run


class Case:
    """Real patients, and unseen ones who stand in for a perfect generator."""

    def __init__(self, events, folders, members=600, non_members=300):
        self.folders = folders
        ids = events["subject_id"].unique().sort().shuffle(0)
        real = members + non_members
        self.splits = pl.DataFrame([ids[:real]]).with_columns(
            split=pl.Series(["train"] * members + ["held_out"] * non_members)
        )
        self.members = events.filter(ID.is_in(ids[:members].implode()))
        self.non_members = events.filter(ID.is_in(ids[members:real].implode()))
        rest = events.filter(ID.is_in(ids[real:].implode()))
        self.real = self.write(pl.concat([self.members, self.non_members]), splits=self.splits)
        self.common = self.members.group_by(CODE).agg(ID.n_unique()).filter(ID >= 11)["code"].implode()
        self.stand_in = self.as_synthetic(rest)

    def as_synthetic(self, events, first_id=10**12):
        """Give real patients new ids, made-up dates and only common codes, and leave out those who reach 90."""
        starts = record_starts(events, load_profile()).join(events.group_by(ID).agg(end=TIME.max()), on="subject_id")
        starts = starts.filter((pl.col("end") < pl.col("birth").dt.offset_by("90y")).fill_null(True))
        moved = TIME + (pl.datetime(2055, 1, 1) - pl.col("start")).fill_null(pl.duration(days=0))
        events = events.join(starts, on="subject_id", maintain_order="left").filter(CODE.is_in(self.common))
        return events.select(ID + first_id, moved, "code", "numeric_value")

    def write(self, events, metadata=None, splits=None):
        root = self.folders.mktemp("cohort")
        write_cohort(root, [sort_events(events)], metadata or {}, splits=splits)
        return open_cohort(root)

    def beside_stand_in(self, events):
        """Write the stand-in together with these real patients, disguised as synthetic ones."""
        return self.write(pl.concat([self.stand_in, self.as_synthetic(events, 2 * 10**12)]))

    def long_record(self, events):
        """Return the record at the upper quartile of length."""
        sizes = events.group_by(ID).len().sort("len", ID)
        return events.filter(ID == sizes["subject_id"][sizes.height * 3 // 4])

    def with_subjects(self, **columns):
        return replace(self.real, subjects=self.real.subjects.with_columns(**columns))

    def put_candidate(self, run, events, **sampling):
        """Write a candidate as `generate` would, for a test that needs to know its patients."""
        shutil.rmtree(run / "private/candidate", ignore_errors=True)
        metadata = {"synthehr": {"demo": True, "model": "first", "grammar": True} | sampling}
        splits = events.select(ID.unique(), split=pl.lit("train"))
        write_cohort(run / "private/candidate", [sort_events(events)], metadata, splits=splits)


@pytest.fixture(scope="session")
def make_case(tmp_path_factory):
    return lambda events, **sizes: Case(events, tmp_path_factory, **sizes)


@pytest.fixture(scope="session")
def case(make_case, tmp_path_factory):
    root = tmp_path_factory.mktemp("hospital") / "meds"
    write_hospital(root, patients=1400, seed=1)
    return make_case(open_cohort(root).frame())


@pytest.fixture(scope="session")
def released(case, tmp_path_factory):
    """A run that has passed its audit, and the report. Read only."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    with open_run(folder, create=True) as run:
        shutil.copytree(case.real.root, run.real)
        run.model.mkdir()
        losses = case.splits.select(ID, loss=ID.hash(0) % 1000 / 1000, reference=1.0, events=50)
        losses.write_parquet(run.model / "losses.parquet")
        run.record(
            demo=True,
            profile=load_profile().model_dump(),
            model={"id": "first"},
            source={"excluded_codes": True, "excluded_patients": False},
            privacy={"epsilon": 2.5, "delta": 1e-5, "unit": "person"},
        )
    case.put_candidate(folder, case.stand_in)
    for stray in ("notes.txt", "data/.hidden.parquet", "metadata/subject_map.parquet"):
        (folder / "private/candidate" / stray).write_text("private")
    return folder, audit_cohort(folder)


@pytest.fixture
def run(released, tmp_path):
    """A copy of the released run, to change."""
    return shutil.copytree(released[0], tmp_path / "run")
