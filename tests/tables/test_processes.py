"""What `synthehr import` leaves behind when things go wrong, with real processes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.tables.importer import import_tables

# Runs the program, which sends itself a signal just before its Nth call of a function.
INTERRUPTED = """
import os, pkgutil, signal
owner, calls = pkgutil.resolve_name({owner!r}), []
original = getattr(owner, {name!r})
def interrupted(*args, **options):
    calls.append(1)
    if len(calls) == {call}:
        os.kill(os.getpid(), signal.{signal})
    return original(*args, **options)
setattr(owner, {name!r}, interrupted)
"""


@pytest.fixture
def folder(tmp_path):
    """Holds `meds`, an earlier import of one event, and `new.csv` with 5,000."""
    for name, count in (("old", 1), ("new", 5000)):
        (tmp_path / f"{name}.csv").write_text("subject_id,time,code\n" + "".join(f"{n},,A\n" for n in range(count)))
    import_tables(tmp_path / "old.csv", tmp_path / "meds")
    return tmp_path


def start(folder, prelude=""):
    program = f"{prelude}\nfrom synthehr.cli.main import main\nmain()"
    command = [sys.executable, "-B", "-c", program, "import", "new.csv", "--out", "meds", "--json"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_a_rerun_finishes(folder):
    import_tables(folder / "new.csv", folder / "meds")
    assert open_cohort(folder / "meds").events == 5000
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["meds"]


@pytest.mark.parametrize(
    ("owner", "name", "call", "events_left"),
    [
        ("pyarrow.parquet", "write_table", 1, 1),
        ("pyarrow.parquet", "write_table", 2, 1),
        ("pathlib.Path", "rename", 2, None),  # between moving the old folder away and the new one in
    ],
)
def test_a_killed_import_leaves_no_partial_output_and_no_lock(folder, owner, name, call, events_left):
    with start(folder, INTERRUPTED.format(owner=owner, name=name, call=call, signal="SIGKILL")) as process:
        assert process.wait() == -signal.SIGKILL
    assert (open_cohort(folder / "meds").events if (folder / "meds").exists() else None) == events_left
    assert_a_rerun_finishes(folder)


def test_a_full_disk_keeps_the_earlier_import(folder):
    process = start(folder, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))")
    message = process.communicate()[1]
    assert process.returncode == 2 and message.count("\n") == 1 and "too large" in message
    assert open_cohort(folder / "meds").events == 1
    assert_a_rerun_finishes(folder)


def test_a_second_import_to_one_folder_is_refused_and_the_first_finishes(folder):
    with start(
        folder, INTERRUPTED.format(owner="pyarrow.parquet", name="write_table", call=2, signal="SIGSTOP")
    ) as first:
        try:
            os.waitpid(first.pid, os.WUNTRACED)
            with pytest.raises(InputError, match="Another import"):
                import_tables(folder / "old.csv", folder / "meds")
        finally:
            first.send_signal(signal.SIGCONT)
        summary = json.loads(first.stdout.read())
    assert first.returncode == 0 and summary["events"] == open_cohort(folder / "meds").events == 5000


@pytest.mark.parametrize("theirs", ["meds/labels.csv", "meds/data/1.parquet", "other/data/0.parquet", "other"])
def test_files_that_no_import_wrote_are_never_replaced(folder, theirs):
    (folder / theirs).parent.mkdir(parents=True, exist_ok=True)
    (folder / theirs).write_text("mine")
    with pytest.raises(InputError, match="folder"):
        import_tables(folder / "new.csv", folder / theirs.split("/")[0])
    assert (folder / theirs).read_text() == "mine"
