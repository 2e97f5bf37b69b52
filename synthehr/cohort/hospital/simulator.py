"""Simulate every patient of the hospital at once, one stage of care at a time.

Every array is [patients]. `who` masks the patients that a stage applies to, and times are whole minutes since _EPOCH.
Random numbers are drawn for everyone, so adding or reordering a draw changes every record of a seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy import ndarray

from synthehr import conventions
from synthehr.cohort.hospital import codes
from synthehr.cohort.hospital.codes import CONDITIONS, DIAGNOSIS, DRUG, ILLNESSES, PROCEDURE, Measurement
from synthehr.cohort.read import SCHEMA

# In minutes.
_HOUR = conventions.HOUR // conventions.MINUTE
_DAY = conventions.DAY // conventions.MINUTE
_YEAR = conventions.YEAR // conventions.MINUTE

_EPOCH = np.datetime64("2010-01-01", "m")
_NO_TIME = np.iinfo(np.int64).min  # numpy's "not a time", for a static event
_MAX_EPISODES = 6
_WELL = -1.0  # the severity of a patient at a routine visit
_WARD_LAB_DAYS = (1, 2, 3, 5, 7, 10, 14, 21)  # counted from the day of admission
_DRIFTING = (*codes.TRIAGE_VITALS, *codes.ARRIVAL_LABS)  # the measurements in which a patient has a level of their own


class _EventBlock(NamedTuple):
    """Events that were recorded together. Every array is [events]."""

    patient: ndarray
    time: ndarray
    code: ndarray  # numbers of the simulator's codes
    value: ndarray  # NaN for none


class _EpisodeOutcome(NamedTuple):
    end: ndarray  # the discharge, or for someone who was not admitted, when they went home
    admitted: ndarray
    died: ndarray
    return_logit: ndarray  # of coming back soon


class HospitalSimulator:
    """The patients' hidden traits, and the events recorded so far. Call `run`, and then `events`."""

    def __init__(self, patients: int, seed: int) -> None:
        """Draw each patient's sex, age, chronic conditions, frailty and usual level of each measurement."""
        self.rng = np.random.default_rng(seed)
        self.patients = patients
        self.everyone = np.ones(patients, bool)
        self.code_numbers: dict[str, int] = {}
        self.blocks: list[_EventBlock] = []

        self.female = self._bernoulli(0.52)
        self.age = 18 + 77 * self.rng.beta(3.2, 2.6, patients)  # in years, at the first visit
        self.has = {condition: self._draw_condition(condition) for condition in CONDITIONS}
        comorbidity = sum(condition.frailty * self.has[condition] for condition in CONDITIONS)
        self.frailty = (self.age - 60) / 45 + comorbidity - 0.2

        self.baseline = {lab: lab.mean + self._normal(0.8 * lab.spread) for lab in _DRIFTING}
        self.baseline[codes.GLUCOSE] += codes.DIABETES_GLUCOSE_RISE * self.has[codes.TYPE_2_DIABETES]
        self.baseline[codes.CREATININE] += codes.KIDNEY_DISEASE_CREATININE_RISE * self.has[codes.KIDNEY_DISEASE]
        self.baseline[codes.HEMOGLOBIN] += np.where(self.female, -0.6, 0.6)
        self.drift = {lab: self._normal(0.6 * lab.spread) for lab in _DRIFTING}

    def run(self) -> None:
        """Record the first visit, and then episodes of illness until each patient dies or does not come back."""
        now = self._first_visit() + self._delay(60 * _DAY, 0.9)
        who = self.everyone
        readmitted = ~self.everyone
        for episode in range(1, _MAX_EPISODES + 1):
            outcome = self._episode(who, now, readmitted)
            alive = who & ~outcome.died
            returns_soon = alive & self._bernoulli_logit(outcome.return_logit) & (episode < _MAX_EPISODES)
            followed, follow_up = self._follow_up(alive & ~returns_soon, outcome.end)

            readmission_gap = self._delay(10 * _DAY).clip(max=29 * _DAY)
            ed_return_gap = self._delay(30 * _HOUR).clip(max=70 * _HOUR)
            soon = outcome.end + np.where(outcome.admitted, readmission_gap, ed_return_gap)
            later = follow_up + _DAY + self._delay(150 * _DAY, 0.8)
            now = np.where(returns_soon, soon, later)
            who = returns_soon | (followed & self._bernoulli(0.38))
            readmitted = returns_soon & outcome.admitted

    def events(self, first_id: int) -> pl.DataFrame:
        """Return what was recorded as sorted MEDS events, with the patients numbered from `first_id`."""
        patient, time, code, value = (np.concatenate(column) for column in zip(*self.blocks, strict=True))
        order = np.lexsort((time, patient))
        columns = {
            "subject_id": patient[order] + first_id,
            "time": (_EPOCH + time[order].astype("timedelta64[m]")).astype("datetime64[us]"),
            "code": pl.Series(list(self.code_numbers)).gather(code[order]),
            "numeric_value": pl.Series(value[order], nan_to_null=True),
        }
        return pl.DataFrame(columns).cast(SCHEMA)

    # Stages of care.

    def _first_visit(self) -> ndarray:
        """Record demographics, and a clinic visit with routine labs and the chronic conditions. Return its time."""
        static = np.full(self.patients, _NO_TIME)
        self._record_one_of(self.everyone, static, ["GENDER//M", "GENDER//F"], self.female)
        for family, shares in (("RACE", codes.RACES), ("MARITAL_STATUS", codes.MARITAL_STATUSES)):
            choices = [f"{family}//{name}" for name in shares]
            self._record_one_of(self.everyone, static, choices, self._categorical(list(shares.values())))
        now = self._in_clinic_hours(self.rng.integers(0, 8 * _YEAR, self.patients))
        birth = (now - self.age * _YEAR).astype(np.int64)
        self._record(self.everyone, birth // _DAY * _DAY, "MEDS_BIRTH")
        self._measure(self.everyone, now, codes.ROUTINE_LABS, _WELL)

        for condition in CONDITIONS:
            variant = self._categorical([3, 1, 1][: len(condition.icd_codes)])
            self._record_one_of(self.has[condition], now, condition.diagnosis_codes, variant)
        has_rare = self._bernoulli(codes.RARE_SHARE * len(codes.RARE_CODES))
        self._record_one_of(has_rare, now, codes.RARE_CODES, self._categorical([1] * len(codes.RARE_CODES)))
        for condition in CONDITIONS:
            self._record(self.has[condition] & self._bernoulli(0.8), now, DRUG + condition.drug)
        return now

    def _episode(self, who: ndarray, now: ndarray, readmitted: ndarray) -> _EpisodeOutcome:
        """Record one acute illness: the arrival, by the ED or by referral, and then going home or a hospital stay."""
        illness, severity = self._draw_illness(readmitted)
        emergency = who & self._bernoulli(0.88)
        admitted = who & (~emergency | readmitted | self._bernoulli_logit(0.5 + 3 * severity))
        sent_home = who & ~admitted
        pain = (codes.PAIN.mean + self._normal(codes.PAIN.spread)).clip(codes.PAIN.low, codes.PAIN.high).round()

        self._record(emergency, now, "ED_REGISTRATION")
        self._measure(who, now, codes.TRIAGE_VITALS, severity)
        self._record(emergency, now, codes.PAIN.code, value=pain)
        lab_time = now + self._delay(40, 0.3)
        gets_labs = admitted | (who & self._bernoulli(0.5))
        self._measure(gets_labs, lab_time, codes.ARRIVAL_LABS, severity)

        decision_time = lab_time + self._delay(3 * _HOUR, 0.3)
        self._treat(sent_home, decision_time, illness, line=0)
        self._diagnose(sent_home, decision_time, illness)
        self._record(emergency, decision_time, "ED_OUT")
        self._record_one_of(admitted, decision_time, [codes.REFERRED_ADMISSION, codes.EMERGENCY_ADMISSION], emergency)
        discharge, died = self._hospital_stay(admitted, decision_time, illness, severity)
        end = np.where(admitted, discharge, decision_time)
        return _EpisodeOutcome(end, admitted, died, self._return_logit(admitted, severity, pain))

    def _hospital_stay(
        self, who: ndarray, start: ndarray, illness: ndarray, severity: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Record a stay from just after its admission. Return when it ends, and who dies in it."""
        in_icu = who & self._bernoulli_logit(-3.9 + 3 * severity)
        died = who & self._bernoulli_logit(-6.2 + 2.6 * severity + 0.8 * self.frailty + 0.6 * in_icu)
        goes_straight_to_icu = self._bernoulli(0.75)
        icu_start = start + np.where(goes_straight_to_icu, self._delay(90), self._delay(_DAY))
        icu_end = icu_start + self._delay(_DAY * np.exp(0.7 * severity), 0.3) + _HOUR
        died_in_icu = in_icu & died & self._bernoulli(0.8)
        on_ward = self._delay(3.6 * _DAY * np.exp(0.4 * severity + 0.3 * self.frailty), 0.25) + 6 * _HOUR
        end = np.where(in_icu, icu_end + on_ward * 3 // 4, start + on_ward)
        end = np.where(died_in_icu, icu_end, end)

        self._ward_treatment(who, start, end, illness, severity)
        self._intensive_care(in_icu, icu_start, icu_end, severity)
        self._ward_labs(who, start, end, severity, died)
        self._diagnose(who, end, illness)
        self._discharge(who, end, severity, died)
        drgs = [codes.DRG + drg for each in ILLNESSES for drg in each.drgs]  # two for each illness
        self._record_one_of(who & ~died, end + 1, drgs, 2 * illness + in_icu)
        return end, died

    def _ward_treatment(self, who: ndarray, start: ndarray, end: ndarray, illness: ndarray, severity: ndarray) -> None:
        """Record the drugs at the start of a stay, and for some the illness's procedure, a third of the way through."""
        self._treat(who, start + 30, illness, line=0)
        self._treat(who & self._bernoulli(0.6), start + 30, illness, line=1)
        for drug in codes.WARD_DRUGS:
            self._record(who & self._bernoulli(0.4), start + _HOUR, DRUG + drug)
        operated = who & self._bernoulli_logit(severity - 0.5)
        procedures = [PROCEDURE + each.procedure for each in ILLNESSES]
        self._record_one_of(operated, start + (end - start) // 3, procedures, illness)

    def _intensive_care(self, who: ndarray, start: ndarray, end: ndarray, severity: ndarray) -> None:
        """Record an ICU stay, with its measurements, ventilation, drugs and first-day SOFA score."""
        unit = self._categorical(list(codes.ICUS.values()))
        self._record_one_of(who, start, [f"ICU_ADMISSION//{name}" for name in codes.ICUS], unit)
        self._measure(who, start, codes.ICU_MEASUREMENTS, severity)
        ventilated = who & self._bernoulli_logit(2 * severity - 3)
        self._record(ventilated, start + 30, codes.VENTILATION)
        for drug in codes.ICU_DRUGS:
            self._record(who & self._bernoulli(0.2 + 0.6 * ventilated), start + 30, DRUG + drug)
        sofa = (1.5 + 3.2 * severity + self._normal(0.9)).clip(0, 24).round()
        self._record(who, np.minimum(start + _DAY, end - 1), "SOFA", value=sofa)
        self._record_one_of(who, end, [f"ICU_DISCHARGE//{name}" for name in codes.ICUS], unit)

    def _ward_labs(self, who: ndarray, start: ndarray, end: ndarray, severity: ndarray, died: ndarray) -> None:
        """Record a stay's morning labs. They worsen steadily in those who will die, and improve in the others."""
        change_by_end = np.where(died, 1, -0.7 * severity - 0.5)
        for day in _WARD_LAB_DAYS:
            morning = (start // _DAY + day) * _DAY + 6 * _HOUR
            progress = ((morning - start) / (end - start)).clip(0, 1)
            self._measure(who & (morning < end), morning, codes.WARD_LABS, severity + progress * change_by_end)

    def _discharge(self, who: ndarray, time: ndarray, severity: ndarray, died: ndarray) -> None:
        """Record the discharge, to more care for the frail and the very ill, and the deaths in hospital."""
        need_for_care = self.frailty + 0.5 * severity + self._normal(0.4)
        destinations = codes.DISCHARGE_DESTINATIONS
        destination = np.where(died, destinations.index("DIED"), np.digitize(need_for_care, [0.5, 1.1]))
        self._record_one_of(who, time, [f"HOSPITAL_DISCHARGE//{name}" for name in destinations], destination)
        self._record(died, time, "MEDS_DEATH")

    def _follow_up(self, who: ndarray, end: ndarray) -> tuple[ndarray, ndarray]:
        """Record a death at home, or else a clinic visit, after an episode. Return who is seen, and a time that day.

        Survivors are seen after more than 30 days, so no readmission is hidden by the end of a record.
        """
        visit = end + 31 * _DAY + self._delay(60 * _DAY, 0.8)
        died_at_home = who & self._bernoulli_logit(-4 + 2 * self.frailty)
        self._record(died_at_home, end + _DAY + self._delay(45 * _DAY, 0.9), "MEDS_DEATH")
        seen = who & ~died_at_home
        self._measure(seen, self._in_clinic_hours(visit), codes.ROUTINE_LABS, _WELL)
        return seen, visit

    # Hidden traits.

    def _draw_condition(self, condition: codes.ChronicCondition) -> ndarray:
        """Draw who has a condition. The chance is proportional to age."""
        can_have = np.where(self.female, "F" in condition.sexes, "M" in condition.sexes)
        return self._bernoulli(condition.share * self.age / self.age.mean()) & can_have

    def _draw_illness(self, readmitted: ndarray) -> tuple[ndarray, ndarray]:
        """Draw an index in ILLNESSES, and a severity. A risk factor gives its illness five times the weight."""
        weights = np.column_stack([each.weight * (1 + 4 * self.has[each.risk_factor]) for each in ILLNESSES])
        illness = (np.log(weights) + self.rng.gumbel(size=weights.shape)).argmax(axis=1)  # Gumbel-max
        usual_severity = np.array([each.severity for each in ILLNESSES])[illness]
        severity = usual_severity + 0.6 * self.frailty + self._normal(0.8) + 0.4 * readmitted
        return illness, severity

    def _return_logit(self, admitted: ndarray, severity: ndarray, pain: ndarray) -> ndarray:
        """Return the logit of a readmission within 30 days, or, for those sent home, of an ED visit within 72 hours."""
        has = self.has
        chronic_risk = 2.6 * has[codes.HEART_FAILURE] + 2 * has[codes.KIDNEY_DISEASE] + 2 * has[codes.LUNG_CANCER]
        ed_risk = 0.7 * (pain - codes.PAIN.mean) + 2.5 * has[codes.ALCOHOL_DEPENDENCE]
        return np.where(admitted, -3.4 + chronic_risk + 0.6 * severity, -3 + ed_risk)

    # Recording events.

    def _record(self, who: ndarray, time: ndarray, code: str, value: ndarray | None = None) -> None:
        """Add an event with this code for each patient in `who`."""
        self._record_one_of(who, time, [code], np.zeros(self.patients, int), value)

    def _record_one_of(
        self, who: ndarray, time: ndarray, choices: Sequence[str], choice: ndarray, value: ndarray | None = None
    ) -> None:
        """Add an event for each patient in `who`, whose code is the one of `choices` at that patient's `choice`."""
        patient = np.flatnonzero(who)
        numbers = np.array([self.code_numbers.setdefault(code, len(self.code_numbers)) for code in choices])
        values = np.full(len(patient), np.nan) if value is None else value[patient]
        self.blocks.append(_EventBlock(patient, time[patient], numbers[choice[patient].astype(int)], values))

    def _measure(self, who: ndarray, time: ndarray, labs: Sequence[Measurement], severity: float | ndarray) -> None:
        """Record measurements: the patient's baseline, plus a drift, plus the effect of severity.

        The drift is an AR(1) process, which takes a step each time that the patient is measured.
        """
        for lab in labs:
            next_drift = 0.8 * self.drift[lab] + self._normal(0.36 * lab.spread)
            self.drift[lab] = np.where(who, next_drift, self.drift[lab])
            value = self.baseline[lab] + self.drift[lab] + lab.slope * severity
            self._record(who, time, lab.code, value=value.clip(lab.low, lab.high).round(lab.decimals))

    def _diagnose(self, who: ndarray, time: ndarray, illness: ndarray) -> None:
        """Record the illness's first diagnosis code, or for three patients in ten its second."""
        diagnoses = [DIAGNOSIS + code for each in ILLNESSES for code in each.icd_codes]  # two for each illness
        self._record_one_of(who, time, diagnoses, 2 * illness + self._bernoulli(0.3))

    def _treat(self, who: ndarray, time: ndarray, illness: ndarray, line: int) -> None:
        """Record the illness's first-line (0) or second-line (1) drug."""
        self._record_one_of(who, time, [DRUG + each.drugs[line] for each in ILLNESSES], illness)

    # Random draws, one for each patient.

    def _normal(self, std: float) -> ndarray:
        return self.rng.normal(0, std, self.patients)

    def _bernoulli(self, probability: float | ndarray) -> ndarray:
        return self.rng.random(self.patients) < probability

    def _bernoulli_logit(self, logit: ndarray) -> ndarray:
        """Draw true with the probability sigmoid(logit)."""
        return self.rng.logistic(size=self.patients) < logit

    def _categorical(self, weights: Sequence[float]) -> ndarray:
        """Draw an index with a probability proportional to its weight."""
        return self.rng.choice(len(weights), self.patients, p=np.divide(weights, sum(weights)))

    def _delay(self, median: float | ndarray, log_std: float = 0.4) -> ndarray:
        """Draw a log-normal length of time, rounded up to whole minutes."""
        return np.ceil(median * np.exp(self._normal(log_std))).astype(np.int64)

    def _in_clinic_hours(self, time: ndarray) -> ndarray:
        """Move each time to a random quarter of an hour from 8:00 to 16:45 on the same day."""
        quarter_hour = self.rng.integers(8 * 4, 17 * 4, self.patients)
        return time // _DAY * _DAY + quarter_hour * 15
