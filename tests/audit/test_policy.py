"""Reading a policy, and telling whether it is looser than the default."""

import pytest

from synthehr.audit.policy import Policy, load_policy
from synthehr.errors import InputError

POLICY = load_policy()


SECOND_LIMITS = [key for key in Policy.model_fields if key.endswith("_bound")]


@pytest.mark.parametrize("key", SECOND_LIMITS)
def test_a_raised_second_limit_is_a_looser_policy(key):
    assert Policy(**POLICY.model_dump() | {key: getattr(POLICY, key) + 0.01}).loosened == [key]
    assert Policy(**POLICY.model_dump() | {key: getattr(POLICY, key) - 0.01}).loosened == []


def test_a_policy_built_without_second_limits_takes_the_defaults():
    assert Policy(**POLICY.model_dump(exclude=set(SECOND_LIMITS) - {"max_auc_bound"})) == POLICY


def test_a_policy_knows_which_of_its_keys_are_looser(tmp_path):
    (tmp_path / "policy.toml").write_text("max_auc = 0.6\nmin_people = 20\nmin_non_members = 50\ncopy_floor = 40")
    assert load_policy(tmp_path / "policy.toml").loosened == ["min_non_members", "max_auc"]
    assert POLICY.loosened == []


@pytest.mark.parametrize("line", ["max_acu = 0.6", "max_auc = nan", "max_auc = 55", "sensitive_codes = 'HIV'", "="])
def test_a_bad_policy_is_refused(tmp_path, line):
    (tmp_path / "policy.toml").write_text(line)
    with pytest.raises(InputError, match=r"policy\.toml"):
        load_policy(tmp_path / "policy.toml")
