import polars as pl
import pytest

from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import Reason
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import SCHEMA, open_cohort
from synthehr.cohort.write import write_cohort

IDENTIFIERS = {
    Reason.NAME: [
        "TEAM//Dr Ada Placeholder",
        "TEAM//DR_PLACEHOLDER",
        "TEAM//Mrs. O'Nobody",
        "SEEN_BY//aplaceholder",
        "ORDERING_PROVIDER//E1234",
        "NOTE//Signed by A. Placeholder",
        "TEAM//Jane Placeholder",
        "TEAM//PLACEHOLDER, JOHN",
        "TEAM//Placeholder, MD",
        "Dr Placeholder",
        "ATTENDING_MD//PLACEHOLDER",
        "ADMITTING_DR//PLACEHOLDER",
        "SURGEON_1//Placeholder",
        "PRIMARY_CARE_PROVIDER//Placeholder",
        "ATTENDING//Cardiology//Placeholder",
        "ATTENDING//Ed Placeholder",
        "MOTHER_NAME//Placeholder",
        "CLINIC//CARDIOLOGY DR PLACEHOLDER",
        "CLINIC//PLACEHOLDER, ADA MD",
    ],
    Reason.CONTACT: [
        "DESK//(555) 010-0123",
        "DESK//555.010.0123",
        "DESK//+44 20 7946 0958",
        "DESK//020 7946 0958",
        "DESK//bleep 4412",
        "DESK//desk@clinic.example",
        "DESK//https://intranet.example/page",
    ],
    Reason.PLACE: [
        "ZIP3//104",
        "ZIP_10423",
        "AREA//SW1A 1AA",
        "AREA//K1A 0B1",
        "AREA//12 Invented Street",
        "CITY//Nod",
        "BENE_ZIP_CD//02139",
        "COUNTY_OF_RESIDENCE//Nod",
        "LSOA11//E01000001",
    ],
    Reason.DATE: [
        "SEEN//2014-03-02T10:00",
        "SEEN//03/02/2014",
        "SEEN//02MAR2014",
        "SEEN//2014Q1",
        "BIRTH_YEAR//1950",
        "DX_YEAR//1998",
        "SEEN//2014-3-2",
    ],
    Reason.AGE: ["AGE//97y 3m", "AGE//97//ICU//2"],
    Reason.NUMBER: ["MRN//A123", "NOTE//chart no. 4100023", "NOTE//123-45-6789"],
}
ORDINARY = [
    "Omeprazole DR Capsule",
    "MEDICATION//DIVALPROEX SODIUM DR TABLET",
    "MS Contin",
    "MR Angiography",
    "LAB//HLA/DR typing",
    "Parkinson's disease",
    "Charcot-Marie-Tooth disease",
    "St John Wort",
    "Paul Bunnell",
    "Swan-Ganz catheter",
    "NDC//00093-0150-01",
    "NDC//0093-0150-01",
    "SNOMED//20140302",
    "LOINC//2019-8",
    "http://loinc.org//718-7",
    "Ortho-Novum 7/7/7",
    "Vitamin D 2000 IU",
    "500-1000 mg",
    "T4 1HR",
    "DRG//AGE >17 W CC",
    "Age-related macular degeneration",
    "STAGE//100",
    "GESTATIONAL_AGE//120",
    "GESTATIONAL_AGE",
    "AGE//[80-90)",
    "AGE_DAYS//97",
    "ATTENDING//Cardiology",
    "HOSPITAL_ADMISSION//PHYSICIAN REFERRAL//WARD",
    "Referred by Physical Therapy",
    "VISIT//TELEPHONE",
    "ADMISSION_DATE",
    "VISIT//TELEPHONE//99441",
    "Telephone call 11-20 minutes",
    "GP//READ//H33..",
    "GP//Diagnosis//Asthma",
    "NURSE//Pain score",
    "REFERRED_BY//GP",
    "INSURANCE_PROVIDER//Medicare",
    "BMI_AGE_PERCENTILE//97",
    "Coronavirus disease 2019",
]
POOLED = {
    "AGE//97": "AGE//90",
    "AGE//[90-100)": "AGE//90",
    "AGE_GROUP//95-99": "AGE_GROUP//90",
    "AGEGRP//GE95": "AGEGRP//90",
    "Age=101": "Age=90",
    "Demo//AgeAtVisit//93//WARD7": "Demo//AgeAtVisit//90//WARD7",
    "AGE_DAYS//35000": "AGE_DAYS//32873",
    "NOTE//97 years old": "NOTE//90 years old",
}
CAPS = {
    "AGE": 90,
    "admit_age": 90,
    "AGEONSET": 90,
    "AGE_AT_1ST_VISIT": 90,
    "AgeInMonths": 1080,
    "PT_AGE_WKS": 4697,
    "AGE_AT_ADMISSION_DAYS": 32_873,
    "AGE//days": 32_873,
    "DAYS_OF_AGE": 32_873,
}
SPELLED = [code for codes in IDENTIFIERS.values() for code in codes]


def screen(folder, codes, descriptions=None):
    """Screen one patient's codes, which leaves nothing but spelling to go by."""
    events = pl.DataFrame({"subject_id": 1, "time": None, "code": codes, "numeric_value": None}).cast(SCHEMA)
    write_cohort(folder, [events], {}, descriptions)
    return find_identifiers(open_cohort(folder), load_profile())


@pytest.fixture(scope="module")
def screening(tmp_path_factory):
    return screen(tmp_path_factory.mktemp("spelled"), [*SPELLED, *ORDINARY, *POOLED, *CAPS])


def test_identifiers_are_withheld_by_spelling_and_their_look_alikes_are_not(screening):
    assert screening.withheld == {code: reason for reason, codes in IDENTIFIERS.items() for code in codes}


def test_ages_over_89_in_codes_are_pooled(screening):
    assert screening.renamed == POOLED


def test_a_named_age_is_capped_in_its_own_unit(screening):
    assert screening.capped == CAPS


def test_the_log_names_families_and_no_identifier(screening):
    log = "\n".join(screening.log_lines()).lower()
    assert "team (6 codes)" in log
    assert not [text for text in ("placeholder", "555", "10423", "4100023", "2014", "//97", "@") if text in log]


def test_descriptions_with_identifiers_are_dropped_and_their_codes_kept(tmp_path):
    telling = ["Ask Dr Placeholder", "Ring 555-010-0123 first", "Mail desk@clinic.example", "A 97-year-old who fell"]
    descriptions = {f"ITEM//{chr(65 + number)}": text for number, text in enumerate([*telling, *ORDINARY[:20]])}
    screening = screen(tmp_path, list(descriptions), descriptions)
    assert [descriptions[code] for code in screening.dropped_descriptions] == telling
    assert not screening.withheld
