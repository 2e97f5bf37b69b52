"""Turn audited files into a release, and let its recipient verify it."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthehr.audit.result import FORMAT_VERSION
from synthehr.cohort.layout import meds_files
from synthehr.errors import InputError
from synthehr.run.folder import DATA_CARD, Run
from synthehr.storage import atomic_file, atomic_folder, read_versioned, sha256

log = logging.getLogger(__name__)

REPORT = "audit.json"
SUMS = "SHA256SUMS"
_WITHDRAWN = "WITHDRAWN.txt"  # beside a release, which itself never changes
_KEPT = "released"  # under private/


def file_hashes(root: Path) -> dict[str, str]:
    return {name: sha256(root / name) for name in meds_files(root)}


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _events_id(files: Mapping[str, str]) -> str:
    return text_hash("".join(sorted(digest for name, digest in files.items() if name.startswith("data/"))))[:16]


def _copy(source: Path, target: Path) -> None:
    for name in meds_files(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


@contextmanager
def snapshot(run: Run, cohort: Path | None = None) -> Iterator[Path]:
    """Yield a private copy of the candidate's MEDS files. It is this copy that is audited and released."""
    copy = run.private / ".scratch-audited"
    shutil.rmtree(copy, ignore_errors=True)
    try:
        _copy(cohort or run.candidate, copy)
        yield copy
    finally:
        shutil.rmtree(copy, ignore_errors=True)


def _sums(files: Mapping[str, str]) -> str:
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(files.items()))


def earlier_releases(run: Run, files: Mapping[str, str]) -> list[Path]:
    """Return one folder for each cohort that this run has released, other than the one with these files."""
    folders = [*(folder / "release" for folder in run.earlier), *sorted((run.private / _KEPT).glob("[!.]*"))]
    distinct = {_events_id(file_hashes(folder)): folder for folder in folders if meds_files(folder)}
    return [folder for name, folder in distinct.items() if name != _events_id(files)]


def _is_whole(release: Path, files: Mapping[str, str], report: Path | None = None) -> bool:
    """Say whether a folder is an intact release of exactly these files."""
    if not (release / REPORT).exists() or file_hashes(release) != files:
        return False
    try:
        return verify_release(release, report).intact
    except InputError:  # its report is damaged
        return False


def keep_standing(run: Run, files: Mapping[str, str]) -> bool:
    """Say whether these files are already the run's release, and see that `release/` and its report are in place.

    A release that was moved away is put back from the run's private copy, so that its fingerprint stays the same.
    """
    report = run.report / REPORT
    kept = run.private / _KEPT / _events_id(files)
    if not run.release.exists() and report.exists() and _is_whole(kept, files, report):
        with atomic_folder(run.release, staging=run.private) as staged:
            shutil.copytree(kept, staged, dirs_exist_ok=True)
    if not _is_whole(run.release, files):
        return False
    with atomic_file(report) as partial:
        shutil.copyfile(run.release / REPORT, partial)
    return True


def reported_files(earlier: Path) -> dict[str, str]:
    """Return the hashes in the report of a folder `earlier/N`, whose release may have been moved away."""
    reports = sorted(earlier.glob(f"*/{REPORT}"))
    return dict(read_versioned(reports[0], FORMAT_VERSION)["files"]) if reports else {}


def is_withdrawn(release: Path) -> bool:
    return release.resolve().name == "release" and (release.resolve().parent / _WITHDRAWN).exists()


def withdraw(earlier: Path, why: str) -> None:
    """Mark the release in a folder `earlier/N` as withdrawn. It may have been handed out, so audits still count it."""
    if not (earlier / _WITHDRAWN).exists():
        (earlier / _WITHDRAWN).write_text(f"{why} Do not hand this out.\n", encoding="utf-8")
        log.warning("The release in %s is withdrawn. Tell whoever has received it.", earlier)


def withdraw_standing(run: Run, why: str) -> None:
    if run.has_released() and (earlier := run.archive_release()):
        withdraw(earlier, why)


def keep_private_copy(run: Run, cohort: Path, files: Mapping[str, str]) -> None:
    """Keep a private copy of a cohort that may be handed out, for `earlier_releases`."""
    folder = run.private / _KEPT / _events_id(files)
    if not folder.exists():
        with atomic_folder(folder) as kept:
            _copy(cohort, kept)


def publish(run: Run, audited: Path, files: Mapping[str, str], card: str) -> None:
    """Make `release/` from the audited copy, provided that every file still has the hash in the report.

    The run keeps a private copy too, so that later audits count this release even if the folder is moved away.
    """
    with atomic_folder(run.release, staging=run.private) as staged:
        _copy(audited, staged)
        (staged / DATA_CARD).write_bytes(card.encode())
        if file_hashes(staged) | {DATA_CARD: sha256(staged / DATA_CARD)} != files:
            raise InputError("The candidate changed while it was being audited, so nothing was released; audit again.")
        shutil.copyfile(run.report / REPORT, staged / REPORT)
        (staged / SUMS).write_bytes(_sums({**files, REPORT: sha256(staged / REPORT)}).encode())
        with atomic_folder(run.private / _KEPT / _events_id(files)) as kept:
            shutil.copytree(staged, kept, dirs_exist_ok=True)


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    headline: str  # the verdict in the release's report
    demo: bool
    files: int
    fingerprint: str  # the report's SHA-256, which the steward can confirm by another channel

    @property
    def intact(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        return {"intact": self.intact} | vars(self)


def verify_release(release: str | Path, report: str | Path | None = None) -> Verification:
    """Check every file of a release against its report's hashes.

    Whoever can change the files can change the report inside too. Give as `report` an audit.json that came by another
    way to rule that out.
    """
    root = Path(release)
    if not any((root / name).exists() for name in (REPORT, SUMS, DATA_CARD)):
        raise InputError(f"{root} is not a synthehr release: it has no {REPORT}.")
    found = {path.relative_to(root).as_posix(): sha256(path) for path in root.rglob("*") if path.is_file()}
    source = Path(report or root / REPORT)
    content = read_versioned(source, FORMAT_VERSION)
    if not isinstance(content.get("files"), dict):
        raise InputError(f"{source} is not an audit report: it lists no files.")
    expected = content["files"] | {REPORT: sha256(source)}
    expected[SUMS] = text_hash(_sums(expected))
    problems = [f"{name} is missing." for name in expected if name not in found]
    problems += [f"{name} has changed." for name in expected if found.get(name, expected[name]) != expected[name]]
    problems += [f"{name} was not audited." for name in sorted(found.keys() - expected.keys())]
    problems += [
        f"{path.name} is a link to a folder." for path in root.rglob("*") if path.is_symlink() and path.is_dir()
    ]
    if content.get("verdict") != "PASS":
        problems.append("The report's verdict is not PASS.")
    if is_withdrawn(root):
        problems.append(f"This release was withdrawn; {_WITHDRAWN} beside it says why.")
    return Verification(problems, str(content.get("headline")), bool(content.get("demo")), len(found), expected[REPORT])
