import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from synthehr.audit.checks.attack_scores import Attack, check_attacks, detectable_auc
from synthehr.audit.checks.power import more_needed, non_members_needed
from synthehr.audit.policy import Policy, load_policy
from synthehr.audit.verdict import Verdict, count_in_words, overall, share_in_words
from synthehr.errors import InputError
from synthehr.stats.auc import auc_with_error
from synthehr.stats.roc import tpr_at
from synthehr.stats.significance import excess_p, ratio_excess_p

POLICY = load_policy()
scores = st.lists(st.integers(0, 9), min_size=2, max_size=30).map(np.array)


def attack(members, non_members, auc=0.5, seed=0):
    """Scores whose AUC is `auc` almost exactly, or by chance around it if `seed` is not 0."""
    rng, shift = np.random.default_rng(seed), np.sqrt(2) * stats.norm.ppf(auc)
    draws = [rng.random(n) if seed else rng.permutation(np.arange(n) + 0.5) / n for n in (members, non_members)]
    is_member = np.arange(members + non_members) < members
    return Attack("attack", stats.norm.ppf(np.concatenate(draws)) + shift * is_member, is_member)


@given(scores, scores)
def test_auc_agrees_with_scikit_learn(members, non_members):
    labels = [1] * len(members) + [0] * len(non_members)
    assert auc_with_error(members, non_members)[0] == pytest.approx(roc_auc_score(labels, [*members, *non_members]))


def test_excess_is_fishers_exact_test():
    assert excess_p(9, 40, 2, 50) == pytest.approx(stats.fisher_exact([[9, 31], [2, 48]], "greater").pvalue)


def test_ratio_test_agrees_with_shuffling_the_people():
    rng = np.random.default_rng(0)
    held, is_member = rng.integers(1, 50, 400), np.arange(400) < 320
    found = rng.binomial(held, rng.beta(2, 4, 400) * np.where(is_member, 1.1, 1))
    shuffles = [is_member, *(rng.permutation(is_member) for _ in range(2000))]
    gaps = np.array([found[m].sum() / held[m].sum() - found[~m].sum() / held[~m].sum() for m in shuffles])
    assert ratio_excess_p(found, held, is_member) == pytest.approx((gaps >= gaps[0]).mean(), abs=0.03)


@pytest.mark.parametrize("non_members", [150, 3000])
def test_tpr_interval_covers_the_true_rate(non_members):
    truth = stats.norm.sf(stats.norm.isf(0.01) - np.sqrt(2) * stats.norm.ppf(0.8))
    found = [tpr_at(*attack(1000, non_members, 0.8, seed).sides(), 0.01, 0.025) for seed in range(1, 101)]
    assert np.mean([rate.low <= truth <= rate.high for rate in found]) >= 0.95
    assert np.median([rate.low for rate in found]) > truth / 8


@pytest.mark.parametrize(
    ("members", "non_members", "auc", "verdict"),
    [
        (1500, 184, 0.5, "PASS"),
        (150, 150, 0.5, "INCONCLUSIVE"),
        (9000, 9000, 0.54, "PASS"),
        (9000, 9000, 0.56, "FAIL"),
        (9000, 9000, 0.4, "FAIL"),
        (1500, 184, 0.56, "INCONCLUSIVE"),
        (1500, 184, 0.44, "INCONCLUSIVE"),
        (1500, 184, 0.41, "FAIL"),
        (1500, 184, 0.59, "FAIL"),
        (100, 100, 0.54, "INCONCLUSIVE"),
        (1500, 99, 0.5, "INCONCLUSIVE"),
        (80, 10, 0.5, "INCONCLUSIVE"),
        (80, 0, 0.5, "INCONCLUSIVE"),
    ],
)
def test_the_auc_rule(members, non_members, auc, verdict):
    checks = check_attacks([attack(members, non_members, auc)] * 5, POLICY)
    assert overall(checks) == verdict
    assert ("non-members" in checks[0].remedy) == (verdict == "INCONCLUSIVE")


def test_a_few_exposed_members_fail_though_the_average_is_fine():
    few = attack(5000, 3000)
    few.score[:300] += 10
    (check,) = check_attacks([few], POLICY)
    assert check.figures["auc"]["value"] < 0.55
    assert check.verdict is Verdict.FAIL


@pytest.mark.parametrize("non_members", [300, 500, 1000, 3000])
@pytest.mark.parametrize("members", [600, 5000])
def test_an_attack_that_names_7_percent_of_members_for_certain_does_not_pass(members, non_members):
    for seed in range(1, 9):
        certain = attack(members, non_members, seed=seed)
        certain.score[: round(0.07 * members)] += 10
        # A tenth of the false alarms, as among ten attacks, makes the lower bounds weakest.
        (check,) = check_attacks([certain], POLICY.model_copy(update={"false_alarm": POLICY.false_alarm / 10}))
        assert check.verdict is not Verdict.PASS


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(100, 1000), st.floats(0.5, 0.62), st.floats(0, 0.08), st.integers(1, 1000))
def test_an_attack_turned_round_gets_the_same_verdict(non_members, auc, certain, seed):
    forward = attack(1000, non_members, auc, seed)
    forward.score[: int(1000 * certain)] += 10
    turned = Attack("attack", -forward.score, forward.is_member)
    assert overall(check_attacks([forward], POLICY)) == overall(check_attacks([turned], POLICY))


def test_tied_scores_do_not_hide_true_positives():
    members = np.arange(2000) < 1000
    non_members = np.arange(1000) < 25
    # An attacker who names 2 in 5 of those with the top score errs on 1% of non-members and finds 20% of members.
    assert tpr_at(members.astype(int), non_members.astype(int), 0.01, 0.025).high > 0.2


def test_a_subgroup_passes_only_if_its_auc_is_bounded():
    plain = attack(3000, 3000)
    few = np.arange(6000) % 60 == 0

    def judged(subgroups, shift):
        scores = plain.score.copy()
        scores[few] = attack(50, 50, shift).score
        return check_attacks([Attack("attack", scores, plain.is_member, subgroups)], POLICY)[-1]

    assert judged({"few": few}, 0.5).verdict == "PASS"
    assert judged({"few": few}, 0.645).verdict == judged({"few": few}, 0.355).verdict == "INCONCLUSIVE"
    tiny = judged({"tiny": np.arange(6000) % 400 == 0}, 0.5)
    assert tiny.verdict == "INCONCLUSIVE"
    assert "Too small to test: tiny." in tiny.finding


def test_an_exposed_subgroup_fails_though_the_average_is_fine():
    plain = attack(4000, 4000)
    old = np.arange(8000) % 10 == 0
    subgroups = {"old": old, "tiny": np.arange(8000) % 400 == 0}
    whole, by_group = check_attacks(
        [Attack("attack", plain.score + 0.6 * (old & plain.is_member), plain.is_member, subgroups)], POLICY
    )
    assert (whole.verdict, by_group.verdict) == ("PASS", "FAIL")
    assert [row["verdict"] for row in by_group.figures["subgroups"]] == ["FAIL", None]


def test_a_nan_or_no_check_is_never_a_pass():
    broken = attack(1000, 1000)
    broken.score[3] = np.nan
    assert overall(check_attacks([broken], POLICY)) == overall([]) == "INCONCLUSIVE"


def test_rates_that_rest_on_few_people_are_not_shown():
    figures = check_attacks([attack(500, 300)], POLICY)[0].figures
    assert figures["tpr_at_0.1_percent"]["note"] == "too few non-members"
    assert figures["tpr_at_1_percent"]["value"] is None
    assert min(tpr for _, tpr in figures["roc"]) * 500 >= 10.5
    assert [count_in_words(n, POLICY, 100) for n in (0, 10, 11, 95)] == [
        "0",
        "fewer than 11",
        "11",
        "all but fewer than 11",
    ]
    assert share_in_words(40, 100, POLICY, people=(3, 60)) == "fewer than 11"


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


def test_resplitting_is_advised_only_where_it_would_hold_out_enough():
    assert "--resplit" in more_needed(5000, 20, 1, POLICY)
    assert "--resplit" not in more_needed(5000, 700, 5, POLICY, auc=0.56)
