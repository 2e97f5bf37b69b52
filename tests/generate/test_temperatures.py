from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.fidelity.result import Figure
from synthehr.generate.temperatures import TemperatureTrial, recommend
from synthehr.stats.bootstrap import Estimate


def trial(temperature, auc, r2=0.99, failing=None):
    values = {"distinguish_auc": auc, "unigram_r2": r2, "dimwise_r2": r2}
    figures = {name: Figure(Estimate(v, v - 0.02, v + 0.02), None) for name, v in values.items() if v}
    groups = CheckGroup.COPIES, CheckGroup.MEMBERSHIP, CheckGroup.GLITCHES
    checks = [Check("check", group, Verdict.FAIL if group is failing else Verdict.PASS, "") for group in groups]
    return TemperatureTrial(temperature, figures, [], checks)


def test_the_classifier_decides_and_the_other_figures_break_a_near_tie():
    assert recommend([trial(0.9, 0.70), trial(1.0, 0.80, r2=0.999)])[0] == 0.9
    assert recommend([trial(0.9, 0.70), trial(1.0, 0.71, r2=0.999)])[0] == 1.0
    assert recommend([trial(0.7, None), trial(1.1, None), trial(1.5, None)])[0] == 1.1


def test_a_leak_at_one_temperature_rules_out_every_other():
    chosen, reason = recommend([trial(0.7, 0.5, failing=CheckGroup.COPIES), trial(1.0, 0.9)])
    assert chosen is None
    assert "fails at 0.7" in reason
    assert recommend([trial(1.0, 0.5, failing=CheckGroup.MEMBERSHIP)], grammar=False)[0] is None


def test_glitches_rule_a_temperature_out_unless_the_grammar_was_off():
    trials = [trial(1.0, 0.8), trial(1.1, 0.6, failing=CheckGroup.GLITCHES)]
    assert (recommend(trials)[0], recommend(trials, grammar=False)[0]) == (1.0, 1.1)
    assert recommend(trials[1:])[0] is None
