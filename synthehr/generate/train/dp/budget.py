"""Divide one privacy budget between the noisy statistics and DP-SGD, and state the guarantee that results."""

import math
from dataclasses import dataclass
from pathlib import Path

from synthehr.cohort.identifiers import dp_vote as identifier_votes
from synthehr.errors import InputError
from synthehr.messages import checksum
from synthehr.privacy.accounting import SampledGaussian, calibrate_noise, epsilon_spent
from synthehr.privacy.answers import AnswerStore, CachedGaussianMechanism
from synthehr.privacy.counts import GaussianMechanism
from synthehr.run.manifest import Options, Privacy
from synthehr.timeline.summary.values import CELL_QUERIES

# Gaussian mechanisms compose by adding 1/σ². These are the queries' shares of that sum; DP-SGD gets the rest. A larger
# share makes its own answer exacter, and the gradients noisier.
QUERY_SHARES = {
    "people": 0.002,
    identifier_votes.QUERY: identifier_votes.BUDGET_SHARE,
    "codes": 0.08,
    "facts": 0.03,  # the constraint counts, from which the grammar is learned
    **dict.fromkeys(CELL_QUERIES, 0.018),
    "values": 0.025,
    "strata": 0.02,
    "rates": 0.04,
    "moments": 0.1,
}
_QUERIES_ON_TIMELINES = ("strata", "rates", "moments")  # these read encoded timelines, so --condition-on affects them

# The share of δ that pays for the thresholds at which a code or value is named. More would name rarer ones, and leave
# less δ for the noise.
_THRESHOLD_DELTA_SHARE = 0.25
_MAX_STATISTICS_EPSILON_SHARE = 0.9  # if statistics have spent more, DP-SGD would learn nothing


@dataclass(frozen=True)
class PrivacyBudget:
    """A run's ε and δ, divided between the Gaussian noise and the thresholds that decide which keys are named."""

    epsilon: float
    delta: float
    abandoned_delta: float = 0.0  # spent on the thresholds of answers that were given under other options

    @property
    def threshold_delta(self) -> float:
        """The chance that this training's thresholds name a key which one person lifted to `min_people`."""
        return self.delta * _THRESHOLD_DELTA_SHARE

    @property
    def noise_delta(self) -> float:
        """The δ that is left for the accountant, which composes the Gaussian mechanisms."""
        return self.delta * (1 - _THRESHOLD_DELTA_SHARE) - self.abandoned_delta

    @property
    def threshold_epsilon(self) -> float:
        """The ε that the thresholds cost: -log(1 - their δ).

        Without that one person such a key is never named, and with them it stays unnamed with probability 1 - δ.
        """
        return -math.log1p(-self.threshold_delta - self.abandoned_delta)

    def count_mechanism(self, answers: AnswerStore, min_people: int) -> GaussianMechanism:
        """Return the mechanism that answers each query of QUERY_SHARES once, or repeats its stored answer."""
        noise = calibrate_noise(self.epsilon, self.noise_delta).noise
        return CachedGaussianMechanism(noise, QUERY_SHARES, self.threshold_delta, answers, min_people)

    def statistics_cost(self, mechanism: GaussianMechanism, answers: AnswerStore) -> SampledGaussian:
        """Compose this training's queries and the run's abandoned ones into one Gaussian mechanism.

        Raises an InputError if the abandoned ones leave too little for DP-SGD.
        """
        precision = mechanism.mechanism.noise**-2 + sum(answer.noise**-2 for answer in answers.abandoned)
        statistics = SampledGaussian(precision**-0.5)
        spent = math.inf if self.noise_delta <= 0 else epsilon_spent([statistics], self.noise_delta)
        if answers.abandoned and spent > _MAX_STATISTICS_EPSILON_SHARE * self.epsilon:
            raise InputError(
                "Trainings with other options have already spent most of this run's privacy budget. Repeat their "
                "options, or raise --epsilon and --delta."
            )
        return statistics

    def sgd_mechanism(self, sampling_rate: float, steps: int, statistics: SampledGaussian) -> SampledGaussian:
        """Return DP-SGD's mechanism, with the least noise that fits the budget beside `statistics`."""
        epsilon = self.epsilon - self.threshold_epsilon
        return calibrate_noise(epsilon, self.noise_delta, sampling_rate, steps, [statistics])

    def guarantee(self, statistics: SampledGaussian, sgd: SampledGaussian, has_person_map: bool) -> Privacy:
        """Return the manifest's entry on what the statistics and DP-SGD spend together."""
        return Privacy(
            epsilon=epsilon_spent([statistics, sgd], self.noise_delta) + self.threshold_epsilon,
            delta=self.delta,
            unit="person (subjects grouped by a person map)" if has_person_map else "subject",
            accountant="PRV",
            statistics_noise=statistics.noise,
            noise_multiplier=sgd.noise,
            sampling_rate=sgd.rate,
            steps=sgd.steps,
        )


def budget_of(options: Options, abandoned_delta: float = 0.0) -> PrivacyBudget:
    assert options.epsilon and options.delta  # `resolve_training` has set both
    return PrivacyBudget(options.epsilon, options.delta, abandoned_delta)


def open_answers(options: Options, folder: Path) -> AnswerStore:
    """Open the run's earlier noisy answers. One is reused if every option that its query depends on is unchanged."""
    data_options = options.model_dump(exclude={"condition_on", "size", "train_minutes"})
    timeline_options = data_options | {"condition_on": options.condition_on}
    keys = {
        query: checksum(timeline_options if query in _QUERIES_ON_TIMELINES else data_options) for query in QUERY_SHARES
    }
    return AnswerStore(folder, keys)
