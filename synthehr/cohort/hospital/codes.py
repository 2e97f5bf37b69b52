"""The simulated hospital's illnesses, measurements and drugs, in MIMIC-IV's MEDS spellings."""

from typing import NamedTuple

DIAGNOSIS = "DIAGNOSIS//ICD//10//"
PROCEDURE = "PROCEDURE//ICD//10//"
DRUG = "MEDICATION//ATC//"
DRG = "DRG//HCFA//"
BOTH_SEXES = "FM"


class Measurement(NamedTuple):
    """A vital sign or a lab test."""

    code: str
    name: str
    mean: float
    spread: float  # the standard deviation between healthy patients
    slope: float  # change per unit of severity
    decimals: int
    low: float  # values are clipped to this range
    high: float


class ChronicCondition(NamedTuple):
    """A condition that is diagnosed at the first visit, and lasts."""

    name: str
    icd_codes: tuple[str, ...]  # a patient gets one of them, most often the first
    drug: str  # an ATC code
    share: float  # of the patients of its sex
    frailty: float = 0.0  # added to the patient's frailty, which makes every illness more severe
    sexes: str = BOTH_SEXES

    @property
    def diagnosis_codes(self) -> list[str]:
        return [DIAGNOSIS + code for code in self.icd_codes]


class AcuteIllness(NamedTuple):
    """The cause of one episode of care."""

    name: str
    icd_codes: tuple[str, str]  # the commoner one first
    drugs: tuple[str, str]  # ATC codes of the first-line and the second-line drug
    procedure: str
    drgs: tuple[str, str]  # without and with intensive care
    weight: float  # how common it is, relative to the others
    severity: float  # on average, at a frailty of 0
    risk_factor: ChronicCondition  # which makes it likelier


HEART_RATE = Measurement("LAB//220045//bpm", "Heart rate", 88, 6, 13, 0, 30, 200)
BLOOD_PRESSURE = Measurement("LAB//220179//mmHg", "Systolic blood pressure", 124, 9, -12, 0, 50, 220)
OXYGEN_SATURATION = Measurement("LAB//220277//%", "Oxygen saturation", 95, 1.2, -2.2, 0, 60, 100)
TEMPERATURE = Measurement("LAB//223761//°F", "Temperature", 99.0, 0.5, 0.6, 1, 94, 107)
PAIN = Measurement("LAB//223791//UNK", "Pain level", 4, 2.5, 0, 0, 0, 10)
GLUCOSE = Measurement("LAB//50931//mg/dL", "Glucose", 105, 14, 0, 0, 40, 600)
CREATININE = Measurement("LAB//50912//mg/dL", "Creatinine", 1.1, 0.18, 0.18, 1, 0.3, 12)
HEMOGLOBIN = Measurement("LAB//51222//g/dL", "Hemoglobin", 12.6, 1.1, -0.6, 1, 4, 19)
SODIUM = Measurement("LAB//50983//mEq/L", "Sodium", 138, 2.5, -1, 0, 115, 160)
LACTATE = Measurement("LAB//50813//mmol/L", "Lactate", 1.9, 0.2, 0.8, 1, 0.4, 15)
WHITE_CELLS = Measurement("LAB//51301//K/uL", "White blood cells", 9.5, 1.4, 2.2, 1, 1, 50)

# What is measured together.
TRIAGE_VITALS = (HEART_RATE, BLOOD_PRESSURE, OXYGEN_SATURATION, TEMPERATURE)
ROUTINE_LABS = (GLUCOSE, CREATININE, HEMOGLOBIN, SODIUM)
ARRIVAL_LABS = (*ROUTINE_LABS, LACTATE, WHITE_CELLS)
WARD_LABS = (*ROUTINE_LABS, WHITE_CELLS)
ICU_MEASUREMENTS = (HEART_RATE, BLOOD_PRESSURE, OXYGEN_SATURATION, LACTATE)

TYPE_2_DIABETES = ChronicCondition("Type 2 diabetes", ("E119", "E1122", "E1165"), "A10BA02", 0.15, 0.1)
HYPERTENSION = ChronicCondition("Hypertension", ("I10",), "C09AA03", 0.35)
HYPERLIPIDEMIA = ChronicCondition("Hyperlipidemia", ("E785", "E7800"), "C10AA05", 0.25)
HEART_FAILURE = ChronicCondition("Heart failure", ("I5022", "I5032"), "C03CA01", 0.12, 0.4)
KIDNEY_DISEASE = ChronicCondition("Chronic kidney disease", ("N1830", "N184"), "A11CC04", 0.10, 0.3)
COPD = ChronicCondition("Chronic obstructive pulmonary disease", ("J449",), "R03BB04", 0.10, 0.2)
ATRIAL_FIBRILLATION = ChronicCondition("Atrial fibrillation", ("I480", "I4891"), "B01AF02", 0.10, 0.1)
LUNG_CANCER = ChronicCondition("Lung cancer", ("C3490",), "L01XA02", 0.05, 0.6)
ALCOHOL_DEPENDENCE = ChronicCondition("Alcohol dependence", ("F1020",), "N07BB04", 0.08, 0.1)
CONDITIONS = (
    TYPE_2_DIABETES,
    HYPERTENSION,
    HYPERLIPIDEMIA,
    HEART_FAILURE,
    KIDNEY_DISEASE,
    COPD,
    ATRIAL_FIBRILLATION,
    LUNG_CANCER,
    ALCOHOL_DEPENDENCE,
    ChronicCondition("Prostatic hyperplasia", ("N400",), "G04CA02", 0.15, sexes="M"),
    ChronicCondition("Prostate cancer", ("C61",), "L02BB03", 0.05, 0.1, sexes="M"),
    ChronicCondition("Uterine leiomyoma", ("D259",), "G03AC06", 0.10, sexes="F"),
    ChronicCondition("Ovarian cancer", ("C569",), "L01CD01", 0.04, 0.3, sexes="F"),
)
DIABETES_GLUCOSE_RISE = 60.0  # mg/dL
KIDNEY_DISEASE_CREATININE_RISE = 1.0  # mg/dL, before the effect of severity

RARE_SHARE = 0.001  # of patients, for each rare diagnosis: too few to be released from a cohort of the default size
RARE_DIAGNOSES = {
    "E7522": "Gaucher disease",
    "G10": "Huntington's disease",
    "E8301": "Wilson's disease",
    "D595": "Paroxysmal nocturnal hemoglobinuria",
    "Q8740": "Marfan syndrome",
}
RARE_CODES = tuple(DIAGNOSIS + code for code in RARE_DIAGNOSES)

# fmt: off
ILLNESSES = (
    AcuteIllness("Sepsis", ("A419", "A4151"), ("J01XA01", "J01CR05"), "02HV33Z", ("872", "871"),
                 weight=1.0, severity=0.8, risk_factor=LUNG_CANCER),
    AcuteIllness("Pneumonia", ("J189", "J159"), ("J01DD04", "J01FA10"), "0B9J8ZX", ("194", "193"),
                 weight=1.2, severity=0.3, risk_factor=LUNG_CANCER),
    AcuteIllness("Acute heart failure", ("I5023", "I5033"), ("C03CA02", "C07AB02"), "B24BZZZ", ("292", "291"),
                 weight=0.6, severity=0.3, risk_factor=HEART_FAILURE),
    AcuteIllness("Myocardial infarction", ("I214", "I2119"), ("B01AC06", "B01AC04"), "027034Z", ("281", "280"),
                 weight=0.5, severity=0.4, risk_factor=HYPERLIPIDEMIA),
    AcuteIllness("Stroke", ("I639", "I6340"), ("B01AD02", "C08CA04"), "03CG3ZZ", ("065", "064"),
                 weight=0.5, severity=0.4, risk_factor=ATRIAL_FIBRILLATION),
    AcuteIllness("Exacerbated lung disease", ("J441", "J440"), ("R03AC02", "H02AB07"), "5A09357", ("191", "190"),
                 weight=0.5, severity=0.0, risk_factor=COPD),
    AcuteIllness("Acute kidney failure", ("N179", "N170"), ("B05BB01", "V03AE01"), "5A1D70Z", ("683", "682"),
                 weight=0.6, severity=0.1, risk_factor=KIDNEY_DISEASE),
    AcuteIllness("Gastrointestinal bleeding", ("K922", "K254"), ("A02BC02", "H01CB02"), "0DJ08ZZ", ("378", "377"),
                 weight=0.6, severity=0.1, risk_factor=ALCOHOL_DEPENDENCE),
    AcuteIllness("Urinary infection", ("N390", "N3000"), ("J01MA02", "J01XE01"), "0T9B70Z", ("690", "689"),
                 weight=1.0, severity=-0.5, risk_factor=TYPE_2_DIABETES),
    AcuteIllness("Chest pain", ("R079", "R0789"), ("C01DA02", "M01AE01"), "4A023N7", ("313", "311"),
                 weight=1.0, severity=-0.8, risk_factor=HYPERTENSION),
)
# fmt: on
WARD_DRUGS = {"N02BE01": "Paracetamol", "B01AB01": "Heparin", "A04AA01": "Ondansetron", "A06AB06": "Senna"}
ICU_DRUGS = {"C01CA03": "Norepinephrine", "N01AX10": "Propofol", "N01AH01": "Fentanyl"}
VENTILATION = PROCEDURE + "5A1945Z"
ICUS = {  # each with how often it is used, relative to the others
    "Medical Intensive Care Unit (MICU)": 5,
    "Surgical Intensive Care Unit (SICU)": 3,
    "Coronary Care Unit (CCU)": 2,
}
REFERRED_ADMISSION = "HOSPITAL_ADMISSION//URGENT//PHYSICIAN REFERRAL"
EMERGENCY_ADMISSION = "HOSPITAL_ADMISSION//EW EMER.//EMERGENCY ROOM"
DISCHARGE_DESTINATIONS = ("HOME", "HOME HEALTH CARE", "SKILLED NURSING FACILITY", "DIED")  # from best to worst
RACES = {"WHITE": 0.62, "BLACK/AFRICAN AMERICAN": 0.17, "HISPANIC OR LATINO": 0.11, "ASIAN": 0.06, "OTHER": 0.04}
MARITAL_STATUSES = {"MARRIED": 0.46, "SINGLE": 0.31, "WIDOWED": 0.13, "DIVORCED": 0.10}


def descriptions() -> dict[str, str]:
    """Return the description of each clinical code."""
    named = {measurement.code: measurement.name for measurement in (*TRIAGE_VITALS, PAIN, *ARRIVAL_LABS)}
    named |= {DIAGNOSIS + code: name for code, name in RARE_DIAGNOSES.items()}
    named |= {DRUG + code: name for code, name in (WARD_DRUGS | ICU_DRUGS).items()}
    for condition in CONDITIONS:
        named |= dict.fromkeys(condition.diagnosis_codes, condition.name)
        named[DRUG + condition.drug] = f"Drug for {condition.name.lower()}"
    for illness in ILLNESSES:
        named |= {DIAGNOSIS + code: illness.name for code in illness.icd_codes}
        named |= {DRUG + code: f"Drug for {illness.name.lower()}" for code in illness.drugs}
        named[PROCEDURE + illness.procedure] = f"Procedure for {illness.name.lower()}"
        without_icu, with_icu = illness.drgs
        named[DRG + without_icu] = illness.name
        named[DRG + with_icu] = f"{illness.name}, with intensive care"
    return named | {VENTILATION: "Mechanical ventilation", "SOFA": "First-day SOFA score"}
