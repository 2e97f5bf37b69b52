"""Which files make up a MEDS folder. Reading, hashing and releasing all list them here, so they cannot disagree."""

import glob
from pathlib import Path

CODES_FILE = "metadata/codes.parquet"
SPLITS_FILE = "metadata/subject_splits.parquet"
DATASET_FILE = "metadata/dataset.json"
METADATA_FILES = (CODES_FILE, SPLITS_FILE, DATASET_FILE)  # those that the MEDS standard defines
PEOPLE_FILE = "metadata/synthehr_people.parquet"  # subject_id, person: kept with a run's copy of the real data
KEY_FILE = "metadata/synthehr_ids.parquet"  # subject_id, source_id: kept with an imported data set


def files_under(folder: Path) -> list[Path]:
    """List the files that are not hidden. Unlike `Path.rglob`, follow linked folders: skipping one would lose data."""
    paths = (folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if not path.is_dir())


def parquet_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() == ".parquet"]


def meds_files(root: Path) -> list[str]:
    """Name the files that are audited and may be released: the shards and MEDS's own three metadata files."""
    shards = (shard.relative_to(root).as_posix() for shard in parquet_files(root / "data"))
    return sorted(name for name in (*shards, *METADATA_FILES) if (root / name).is_file())


def has_other_files(root: Path) -> bool:
    """Tell whether the folder holds any file besides its `meds_files`, even a hidden one or one behind a link."""
    with_linked = set(files_under(root))
    with_hidden = {path for path in root.rglob("*") if path.is_file()}
    expected = {root / name for name in meds_files(root)}
    return bool((with_linked | with_hidden) - expected)
