"""Mark the codes that say when a patient was born or died, and of which sex they are."""

import polars as pl

from synthehr.cohort.profile import Profile, has_role, is_demographic


def roles_of(codes: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return is_birth, is_death, is_demographic and sex (1 female, -1 male, else 0) for each row's code."""
    return codes.select(
        is_birth=has_role(profile.birth),
        is_death=has_role(profile.death),
        is_demographic=is_demographic(profile),
        sex=has_role(profile.female).cast(pl.Int32) - has_role(profile.male).cast(pl.Int32),
    )
