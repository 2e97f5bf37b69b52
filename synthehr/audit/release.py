"""Turn audited files into a release, and let its recipient verify it.

A run's current release is its `release/`. Those that it has replaced or withdrawn are archived in `earlier/N/`. The run
also keeps a private copy of each, so that later audits count a release even if its folder is moved away.

Throughout, `files` is the SHA-256 of each file of a cohort, by its path within the cohort.
"""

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
CHECKSUMS = "SHA256SUMS"
_WITHDRAWN = "WITHDRAWN.txt"  # beside a release, which itself never changes
_PRIVATE_COPIES = "released"  # a folder under private/


def file_hashes(root: Path) -> dict[str, str]:
    """Return the SHA-256 of each MEDS file in a folder, by its path within the folder."""
    return {name: sha256(root / name) for name in meds_files(root)}


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _cohort_id(files: Mapping[str, str]) -> str:
    """Return a short id that depends only on the contents of a cohort's event files, and not on its metadata."""
    event_hashes = sorted(digest for name, digest in files.items() if name.startswith("data/"))
    return text_hash("".join(event_hashes))[:16]


def _private_copy(run: Run, files: Mapping[str, str]) -> Path:
    """Return the folder in which a run keeps its copy of the cohort with these files."""
    return run.private / _PRIVATE_COPIES / _cohort_id(files)


def _copy_meds_files(source: Path, target: Path) -> None:
    for name in meds_files(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _checksums_text(files: Mapping[str, str]) -> str:
    """Return the content of SHA256SUMS, in the format of `sha256sum`."""
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(files.items()))


@contextmanager
def snapshot(run: Run, cohort: Path | None = None) -> Iterator[Path]:
    """Yield a temporary, private copy of a cohort's MEDS files: by default, of the run's candidate.

    It is this copy that is audited and released, so a change to the original in between has no effect.
    """
    copy = run.private / ".scratch-audited"
    shutil.rmtree(copy, ignore_errors=True)
    try:
        _copy_meds_files(cohort or run.candidate, copy)
        yield copy
    finally:
        shutil.rmtree(copy, ignore_errors=True)


def earlier_releases(run: Run, files: Mapping[str, str]) -> list[Path]:
    """Return one folder for each cohort that this run has released, other than the one with these files."""
    archived = [folder / "release" for folder in run.earlier]
    private_copies = sorted((run.private / _PRIVATE_COPIES).glob("[!.]*"))
    by_id = {_cohort_id(file_hashes(folder)): folder for folder in archived + private_copies if meds_files(folder)}
    return [folder for cohort_id, folder in by_id.items() if cohort_id != _cohort_id(files)]


def _is_intact_release_of(folder: Path, files: Mapping[str, str], report: Path | None = None) -> bool:
    """Say whether a folder is an intact release of exactly these files, by its own report or the one given."""
    if not (folder / REPORT).exists() or file_hashes(folder) != files:
        return False
    try:
        return verify_release(folder, report).intact
    except InputError:  # its report is damaged
        return False


def reuse_release(run: Run, files: Mapping[str, str]) -> bool:
    """If these files are already the run's release, see that `release/` and its report are in place, and return True.

    A release that was moved away is put back from the run's private copy, so that its fingerprint stays the same.
    """
    report = run.report / REPORT
    private_copy = _private_copy(run, files)
    if not run.release.exists() and report.exists() and _is_intact_release_of(private_copy, files, report):
        with atomic_folder(run.release, staging=run.private) as staged:
            shutil.copytree(private_copy, staged, dirs_exist_ok=True)
    if not _is_intact_release_of(run.release, files):
        return False
    with atomic_file(report) as partial:
        shutil.copyfile(run.release / REPORT, partial)
    return True


def reported_files(archive: Path) -> dict[str, str]:
    """Return the hashes in the report of a folder `earlier/N`, whose release may have been moved away."""
    reports = sorted(archive.glob(f"*/{REPORT}"))
    return dict(read_versioned(reports[0], FORMAT_VERSION)["files"]) if reports else {}


def is_withdrawn(release: Path) -> bool:
    """Say whether a release still lies in its run's archive, with a notice of withdrawal beside it."""
    folder = release.resolve()
    return folder.name == "release" and (folder.parent / _WITHDRAWN).exists()


def withdraw(archive: Path, why: str) -> None:
    """Mark the release in a folder `earlier/N` as withdrawn. It may have been handed out, so audits still count it."""
    if not (archive / _WITHDRAWN).exists():
        (archive / _WITHDRAWN).write_text(f"{why} Do not hand this out.\n", encoding="utf-8")
        log.warning("The release in %s is withdrawn. Tell whoever has received it.", archive)


def withdraw_current(run: Run, why: str) -> None:
    """Archive the run's current release, if it has one, and mark it as withdrawn."""
    if not run.has_current_release():
        return
    archive = run.archive_release()
    if archive:
        withdraw(archive, why)


def keep_private_copy(run: Run, cohort: Path, files: Mapping[str, str]) -> None:
    """Keep a private copy of a cohort that someone else may hand out, so that `earlier_releases` counts it."""
    folder = _private_copy(run, files)
    if not folder.exists():
        with atomic_folder(folder) as copy:
            _copy_meds_files(cohort, copy)


def publish(run: Run, audited: Path, files: Mapping[str, str], card: str) -> None:
    """Make `release/` and its private copy from the audited snapshot, the data card and the run's audit.json.

    Nothing is released unless every file, the card among them, still has its hash in `files`.
    """
    with atomic_folder(run.release, staging=run.private) as staged:
        _copy_meds_files(audited, staged)
        (staged / DATA_CARD).write_bytes(card.encode())
        staged_files = file_hashes(staged) | {DATA_CARD: sha256(staged / DATA_CARD)}
        if staged_files != files:
            raise InputError("The candidate changed while it was being audited, so nothing was released; audit again.")
        shutil.copyfile(run.report / REPORT, staged / REPORT)
        checksums = _checksums_text({**files, REPORT: sha256(staged / REPORT)})
        (staged / CHECKSUMS).write_bytes(checksums.encode())
        with atomic_folder(_private_copy(run, files)) as copy:
            shutil.copytree(staged, copy, dirs_exist_ok=True)


@dataclass(frozen=True)
class Verification:
    """What `verify_release` found."""

    problems: list[str]
    headline: str  # the verdict in the release's report
    demo: bool
    files: int  # how many the folder holds
    fingerprint: str  # the report's SHA-256, which the steward can confirm by another channel

    @property
    def intact(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        return {"intact": self.intact} | vars(self)


def _differences(found: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    """Return a sentence for each file that is missing, changed or added, given two sets of hashes by name."""
    missing = [f"{name} is missing." for name in expected if name not in found]
    changed = [f"{name} has changed." for name in expected if name in found and found[name] != expected[name]]
    added = [f"{name} was not audited." for name in sorted(found.keys() - expected.keys())]
    return missing + changed + added


def verify_release(release: str | Path, report: str | Path | None = None) -> Verification:
    """Check every file of a release against its report's hashes.

    Whoever can change the files can change the report inside too. Give as `report` an audit.json that came by another
    way to rule that out.
    """
    root = Path(release)
    if not any((root / name).exists() for name in (REPORT, CHECKSUMS, DATA_CARD)):
        raise InputError(f"{root} is not a synthehr release: it has no {REPORT}.")
    found = {path.relative_to(root).as_posix(): sha256(path) for path in root.rglob("*") if path.is_file()}
    report_path = Path(report or root / REPORT)
    content = read_versioned(report_path, FORMAT_VERSION)
    if not isinstance(content.get("files"), dict):
        raise InputError(f"{report_path} is not an audit report: it lists no files.")
    expected = content["files"] | {REPORT: sha256(report_path)}
    expected[CHECKSUMS] = text_hash(_checksums_text(expected))

    problems = _differences(found, expected)
    linked_folders = [path for path in root.rglob("*") if path.is_symlink() and path.is_dir()]
    problems += [f"{path.name} is a link to a folder." for path in linked_folders]
    if content.get("verdict") != "PASS":
        problems.append("The report's verdict is not PASS.")
    if is_withdrawn(root):
        problems.append(f"This release was withdrawn; {_WITHDRAWN} beside it says why.")
    return Verification(
        problems=problems,
        headline=str(content.get("headline")),
        demo=bool(content.get("demo")),
        files=len(found),
        fingerprint=expected[REPORT],
    )
