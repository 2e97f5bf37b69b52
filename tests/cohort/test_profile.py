import pytest

from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError


@pytest.mark.parametrize(
    ("code", "suffixes"),
    [
        ("DIAGNOSIS//ICD//10//E1122", ["E11", "E1122"]),
        ("DIAGNOSIS//ICD10CM//S72.001A", ["S72", "S72.001", "S72.001A"]),
        ("MEDICATION//ATC//A10BA02", ["A10", "A10B", "A10BA02"]),
    ],
)
def test_a_codes_lineage_follows_its_hierarchy(code, suffixes):
    family = code.removesuffix(suffixes[-1])
    assert load_profile().lineage(code) == [family, *(family + suffix for suffix in suffixes)]


def test_a_code_of_no_hierarchy_is_cut_at_its_separators():
    assert load_profile().lineage("LAB//K|serum") == ["LAB", "LAB//K", "LAB//K|serum"]


def test_a_profile_file_changes_only_its_keys_and_is_checked(tmp_path):
    (path := tmp_path / "profile.toml").write_text("\ufeffdeath = '^DIED'\n[stays.ward]\nstart = 'IN'\nend = 'OUT'")
    profile = load_profile(path)
    assert (profile.death, profile.birth, len(profile.stays)) == ("^DIED", "^MEDS_BIRTH", 4)
    for content, message in {"death = '('": "regular expression", "deth = 'x'": "deth", "death =": "TOML"}.items():
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            load_profile(path)
