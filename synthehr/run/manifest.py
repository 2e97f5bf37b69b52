"""A run's manifest: what the run was trained on and how, and every audit that it has been through.

Version 2 added optional entries only, so a manifest of version 1 is read as it is.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.people.split import SplitShares
from synthehr.cohort.profile import Profile
from synthehr.conventions import MIN_PEOPLE

FORMAT_VERSION = 2

Hashes = dict[str, str]  # SHA-256 by file name
AuditKind = Literal["audit", "sweep", "pack", "clear", "accept"]  # the command that ran it


class ManifestPart(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Options(ManifestPart):
    """The options of a training, with files as their hashes, so that moving a file changes nothing."""

    data: Hashes | None = None
    encoding: str | None = None
    resplit: bool = False
    person_map: Hashes | None = None
    exclude_code: list[str] = []
    exclude_patients: Hashes | None = None
    allow_code: list[str] = []
    profile: Hashes | None = None
    min_people: int = MIN_PEOPLE  # the one key of the policy that shapes a model
    condition_on: list[str] = []
    bins: Literal["fitted", "published"] = "fitted"
    size: str | None = None
    train_minutes: float | None = None  # None for no cap
    epsilon: float | None = None
    delta: float | None = None
    tokenizer: Hashes | None = None
    start_from: Hashes | None = None
    generator: Hashes | None = None
    synthetic: list[Hashes] | None = None


class TrainingEntry(ManifestPart):
    """How the model was, or is being, trained."""

    options: Options = Options()
    seed: int = 0
    size: int | str | None = None  # as chosen, where the options leave it open


class DataSource(ManifestPart):
    """Where the run's copy of the data came from."""

    hashes: Hashes = {}
    excluded_codes: bool = False
    excluded_patients: bool = False
    shares: SplitShares | None = None  # None in version 1, whose splits were not dealt by hash
    # Whether no count of people set the splits: they are the source's own, or were dealt in constant shares.
    private_splits: bool = False


class ModelEntry(ManifestPart):
    """A model's id, and beside it the figures of its training."""

    model_config = ConfigDict(extra="allow")
    id: str
    cut_short_at: float | None = None  # the share of its planned steps that --train-minutes allowed, if not all


class ExternalSources(ManifestPart):
    """What the model learned from besides the run's own patients."""

    packs: dict[str, str] = {}  # the site of each pack
    codes: list[str] = []  # that the packs brought
    tokenizer: str | None = None  # the id of the shared tokenizer
    unaudited: bool = False  # whether it learned from a cohort that no audit stands behind


class Privacy(ManifestPart):
    """A differential privacy guarantee, with all that it takes to check it."""

    epsilon: float
    delta: float
    unit: str
    accountant: str | None = None
    statistics_noise: float | None = None
    noise_multiplier: float | None = None
    sampling_rate: float | None = None
    steps: int | None = None


class Attempt(ManifestPart):
    """One audit, whatever its verdict. All are kept, so that no one can sample until luck gives a PASS."""

    time: str
    kind: AuditKind = "audit"
    model: str | None = None  # None for another generator's cohort
    verdict: str
    failed: list[str] = []  # groups of checks
    barred: bool = False  # whether it found the model exposing its members
    loosened: list[str] = []  # the policy's keys that were looser than the default
    min_people: int = MIN_PEOPLE
    files: Hashes = {}


class SiteVerdict(ManifestPart):
    """What another site found when it audited one of this run's cohorts."""

    pack: str
    model: str
    files: Hashes
    verdict: str


class Manifest(ManifestPart):
    """The content of `private/manifest.json`."""

    format_version: int = FORMAT_VERSION
    # The data, and the model made of it. A retraining replaces these together.
    demo: bool = False
    source: DataSource = DataSource()
    profile: Profile | None = None
    policy: dict[str, Any] = {}  # the keys that differ from the default policy
    screening: Screening = Screening()
    training: TrainingEntry | None = None
    model: ModelEntry | None = None
    sources: ExternalSources = ExternalSources()
    privacy: Privacy | None = None
    # The run's history, which outlives every model.
    attempts: list[Attempt] = []
    site: str | None = None  # the name under which a summary was sent
    packed: dict[str, str] = {}  # the site's name in each pack, by model
    clearances: list[SiteVerdict] = []

    @property
    def options(self) -> Options:
        return self.training.options if self.training else Options()

    @property
    def model_id(self) -> str:
        return self.model.id if self.model else ""

    @property
    def cut_short_at(self) -> float | None:
        return self.model.cut_short_at if self.model else None

    @property
    def barred(self) -> set[str]:
        """The models that an audit has found exposing their members."""
        return {attempt.model for attempt in self.attempts if attempt.barred and attempt.model}

    @property
    def has_shared_anything(self) -> bool:
        """Whether a summary, a release, a pack or a clearance may have left the run."""
        passed = (attempt.verdict == "PASS" for attempt in self.attempts if attempt.kind != "sweep")
        return self.site is not None or any(passed)

    @property
    def history(self) -> dict[str, Any]:
        """The entries that a retraining keeps."""
        return {name: getattr(self, name) for name in ("attempts", "site", "packed", "clearances")}
