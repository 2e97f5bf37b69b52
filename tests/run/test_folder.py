"""The run folder keeps each release beside its own report."""

import shutil

from synthehr.run.folder import Run


def publish(run, text):
    for folder in (run.release, run.report):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "audit.json").write_text(text)


def test_a_release_is_never_filed_under_the_report_of_one_that_was_handed_out(tmp_path):
    run = Run(tmp_path / "run")
    publish(run, "first")
    run.archive_release()
    shutil.copytree(run.earlier[0], run.path / "earlier/1 copy")
    (run.earlier[0] / "release").rename(tmp_path / "handed out")
    publish(run, "second")
    run.archive_release()
    assert run.earlier == [run.path / "earlier/2"]
    assert [file.read_text() for file in run.earlier[0].glob("*/audit.json")] == ["second", "second"]
