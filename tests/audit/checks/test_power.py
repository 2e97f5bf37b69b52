"""The stated power of the membership attacks, and the advised numbers of people, against simulation."""

import numpy as np
import pytest

from synthehr.audit.checks.attack_scores import check_attacks
from synthehr.audit.checks.power import detectable_auc, more_people_remedy, non_members_needed
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import overall
from tests.audit.examples import attack

POLICY = load_policy()


@pytest.mark.parametrize("members", [600, 5000])
def test_clean_scores_pass_at_the_advised_size(members):
    needed = non_members_needed(members, 1, POLICY)

    def passes(non_members):
        checks = (check_attacks([attack(members, non_members, seed=seed)], POLICY) for seed in range(1, 41))
        return np.mean([overall(own) == "PASS" for own in checks])

    assert passes(needed) >= 0.87
    assert passes(needed // 2) < 0.87


def test_the_stated_power_holds_in_simulation():
    smallest = detectable_auc(2000, 200, 1, POLICY)
    fails = [overall(check_attacks([attack(2000, 200, smallest, seed)], POLICY)) == "FAIL" for seed in range(1, 101)]
    assert 0.68 < np.mean(fails) < 0.92


def test_resplitting_is_advised_only_where_it_would_hold_out_enough():
    assert "--resplit" in more_people_remedy(5000, 20, 1, POLICY)
    assert "--resplit" not in more_people_remedy(5000, 700, 5, POLICY, auc=0.56)
