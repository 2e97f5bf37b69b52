"""How a command's options combine with those that its run has stored, in each state of the run. Nothing is trained."""

import shutil

import pytest

from synthehr.audit.policy import load_policy
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.prepare.resolve_options import options_for_new_model, resolve_training
from synthehr.generate.settings import Training
from synthehr.run.folder import Run, open_run
from synthehr.run.manifest import Attempt, ModelEntry, Privacy
from tests.records import frame

TWENTY = load_policy().model_copy(update={"min_people": 20})
FAILED_AUDIT = Attempt(time="2026-05-01T10:00:00+00:00", verdict="FAIL")


def write_meds(folder, patients):
    records = ([(0, "VISIT"), (1, "LAB", number), (2, "SECRET")] for number in range(patients))
    write_cohort(folder, [frame(*records)], {})
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_meds(tmp_path_factory.mktemp("options") / "meds", 100)


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    return write_meds(tmp_path_factory.mktemp("options") / "meds", 120)


@pytest.fixture(scope="module")
def begun(tmp_path_factory, data):
    with open_run(tmp_path_factory.mktemp("options") / "run", create=True) as run:
        resolve_training(run, Training(data, size=3, condition_on=["LAB"], policy=TWENTY), seed=7)
    run.training.mkdir()
    return run


@pytest.fixture
def unfinished(begun, tmp_path):
    """A run whose training has tokenized its data, and has no model yet."""
    return Run(shutil.copytree(begun.path, tmp_path / "run"))


@pytest.fixture
def finished(unfinished):
    unfinished.training.rmdir()
    unfinished.record(model=ModelEntry(id="0a"))
    return unfinished


def with_stored_options(run, **options):
    entry = run.manifest().training
    run.record(training=entry.model_copy(update={"options": entry.options.model_copy(update=options)}))
    return run


def test_a_first_training_ingests_the_data_and_fills_in_the_defaults(unfinished):
    entry = unfinished.manifest().training
    assert (entry.seed, entry.options.size, entry.options.min_people) == (7, "3", 20)
    assert (entry.options.train_minutes, entry.options.delta) == (None, None)
    assert len(open_cohort(unfinished.real)) == 100


def test_the_same_options_or_none_resume_even_if_the_data_has_moved(unfinished, data, tmp_path):
    before = unfinished.manifest()
    moved = shutil.copytree(data, tmp_path / "moved")
    for training in (Training(), Training(size="3"), Training(moved, condition_on=["LAB", "LAB"])):
        resolve_training(unfinished, training, seed=0)
        assert unfinished.manifest() == before and unfinished.training.exists()


def test_a_changed_option_starts_over_and_inherits_the_others(unfinished):
    before = unfinished.manifest().options
    resolve_training(unfinished, Training(size=1), seed=0)
    assert unfinished.manifest().options == before.model_copy(update={"size": "1"})
    assert not unfinished.training.exists()


def test_a_restart_keeps_the_options_and_takes_another_seed_after_each_audit(unfinished):
    before = unfinished.manifest().options
    unfinished.record(attempts=[FAILED_AUDIT, FAILED_AUDIT])
    resolve_training(unfinished, Training(), seed=7, restart=True)
    assert (unfinished.manifest().options, unfinished.manifest().training.seed) == (before, 9)
    assert not unfinished.training.exists()


def test_new_data_resets_the_models_options_but_not_those_that_protect_patients(unfinished, other_data):
    resolve_training(with_stored_options(unfinished, epsilon=4.0, delta=1e-6), Training(other_data), seed=0)
    options = unfinished.manifest().options
    assert (options.size, options.condition_on) == (None, [])
    assert (options.min_people, options.epsilon, options.delta) == (20, 4, 1e-6)
    assert len(open_cohort(unfinished.real)) == 120


def test_conditions_are_not_inherited_from_a_try_that_never_tokenized(unfinished, data):
    unfinished.training.rmdir()
    resolve_training(unfinished, Training(data), seed=0)
    assert (unfinished.manifest().options.condition_on, unfinished.manifest().options.size) == ([], "3")


def test_data_is_not_replaced_once_it_has_been_audited(unfinished, other_data):
    unfinished.record(attempts=[FAILED_AUDIT])
    with pytest.raises(InputError, match="holds other data"):
        resolve_training(unfinished, Training(other_data), seed=0)
    assert len(open_cohort(unfinished.real)) == 100 and unfinished.training.exists()


def test_an_exclusion_needs_the_data_again_and_is_never_dropped_by_omission(unfinished, data, other_data):
    with pytest.raises(InputError, match="holds other data"):
        resolve_training(unfinished, Training(exclude_code=["SECRET"]), seed=0)
    resolve_training(unfinished, Training(data, exclude_code=["SECRET"]), seed=0)
    assert set(open_cohort(unfinished.real).frame()["code"]) == {"VISIT", "LAB"}
    with pytest.raises(InputError, match="was begun with --exclude-code"):
        resolve_training(unfinished, Training(other_data), seed=0)


def test_epsilon_needs_the_data_again_to_split_it_independently(unfinished, data):
    with pytest.raises(InputError, match="ε would not hold"):
        resolve_training(unfinished, Training(epsilon=8), seed=0)
    resolve_training(unfinished, Training(data, epsilon=8), seed=0)
    manifest = unfinished.manifest()
    assert manifest.source.private_splits and manifest.options.delta == 1e-5


def test_a_new_starting_point_replaces_the_stored_one_and_the_size(unfinished, data):
    run = with_stored_options(unfinished, tokenizer={"file": "0b"})
    options = options_for_new_model(run, Training(start_from=data))  # only hashed here, so any folder will do
    assert options.start_from and (options.tokenizer, options.size) == (None, None)
    with pytest.raises(InputError, match="--tokenizer cannot be combined with --bins"):
        options_for_new_model(run, Training(bins="published"))


def test_a_pack_that_is_used_as_it_is_takes_no_training_options(unfinished):
    run = with_stored_options(unfinished, generator={"pack.json": "0b"}, size=None, condition_on=[])
    assert options_for_new_model(run, Training()).generator
    with pytest.raises(InputError, match="uses a pack as it is"):
        options_for_new_model(run, Training(size=2))


def test_a_pack_cannot_be_given_to_the_demo(tmp_path, data):
    with open_run(tmp_path / "run", create=True) as run, pytest.raises(InputError, match="--start-from needs --data"):
        resolve_training(run, Training(start_from=data), seed=0)


def test_a_finished_model_is_left_alone_and_other_options_are_told_the_way_out(finished, data, other_data):
    before = finished.manifest()
    resolve_training(finished, Training(data, size=3), seed=1)
    with pytest.raises(InputError, match=r"--size differs .* --retrain"):
        resolve_training(finished, Training(size=1), seed=0)
    with pytest.raises(InputError, match=r"--data differs .* new --run folder"):
        resolve_training(finished, Training(other_data), seed=0)
    assert finished.manifest() == before

    finished.record(privacy=Privacy(epsilon=8, delta=1e-5, unit="subject"))
    with pytest.raises(InputError, match=r"--size differs .* new --run folder"):
        resolve_training(finished, Training(size=1), seed=0)


def test_a_finished_model_takes_a_policy_that_it_can_meet(finished):
    resolve_training(finished, Training(policy=TWENTY.model_copy(update={"max_auc": 0.52})), seed=0)
    assert finished.manifest().policy == {"min_people": 20, "max_auc": 0.52}
