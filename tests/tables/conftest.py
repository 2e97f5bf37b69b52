import pytest

from synthehr.cohort.read import open_cohort
from synthehr.tables.importer import import_tables


@pytest.fixture
def imported(tmp_path):
    """Import one table's content, or a dict of files; return the summary and the events as tuples."""

    def run(files, mapping=None, **options):
        (source := tmp_path / "source").mkdir(exist_ok=True)
        for name, content in (files if isinstance(files, dict) else {"events.csv": files}).items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if mapping:
            (tmp_path / "mapping.toml").write_text(mapping, encoding="utf-8")
        summary = import_tables(source, tmp_path / "meds", mapping=mapping and tmp_path / "mapping.toml", **options)
        return summary, open_cohort(summary.out).frame().rows()

    return run
