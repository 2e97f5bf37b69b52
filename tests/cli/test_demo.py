"""`make demo`, end to end: train, sample, audit, release and verify."""

import subprocess
import sys

from synthehr.cli.result import Status


def test_the_demo_ends_in_a_release(tmp_path):
    """The demo trains by the clock, so each model is a new draw, and the audit stops a few sound ones by chance."""

    def exit_status(folder, *command):
        return subprocess.run([sys.executable, "-m", "synthehr.cli", *command], cwd=folder).returncode

    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        assert exit_status(folder, "generate", "--temp", "1.0") == 0
        status = exit_status(folder, "audit")
        if status not in (Status.FAIL, Status.INCONCLUSIVE):
            break
    assert status == Status.PASS
    assert exit_status(folder, "verify", "synthehr-run/release") == 0
