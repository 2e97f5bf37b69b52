"""Render one self-contained HTML page."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from synthehr.storage import atomic_file

REAL_COLOUR, SYNTHETIC_COLOUR = "#1f5fa8", "#d1620f"


def data_url(figure: Figure) -> str:
    """Return a figure as a PNG in a data URL, for an `img` tag."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill a template from `templates/`. Every value is escaped."""
    pages = Environment(loader=PackageLoader("synthehr.report"), autoescape=True, undefined=StrictUndefined)
    with atomic_file(path) as partial:
        partial.write_text(pages.get_template(template).render(**content), encoding="utf-8")
