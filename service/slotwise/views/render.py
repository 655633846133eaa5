"""HTML from the views. Every value is escaped, and a page loads nothing but itself."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from slotwise.views import picture, summary
from slotwise.views.activity import Activity
from slotwise.views.charts import duration, line_chart, percent
from slotwise.views.history import history_of
from slotwise.views.names import model_name, plain_text
from slotwise.views.usage import usage_of

_STYLE, _SCRIPT = ((files(__package__) / "templates" / name).read_text("utf-8") for name in ("style.css", "live.js"))


def _source(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


# Only the one style sheet applies, so templates cannot use style attributes.
_REPORT_POLICY = f"default-src 'none'; style-src {_source(_STYLE)}; img-src data:; base-uri 'none'; form-action 'none'"
PAGE_POLICY = f"{_REPORT_POLICY}; script-src {_source(_SCRIPT)}; connect-src 'self'; frame-ancestors 'none'"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(
    number="{:,}".format, percent=percent, duration=duration, text=plain_text, model=model_name, counted=counted
)
TEMPLATES.globals.update(
    STYLE=_STYLE,
    SCRIPT=_SCRIPT,
    CAUSES=summary.CAUSES,
    REASONS=summary.REASONS,
    WIDTH=picture.WIDTH,
    summary_of=summary.summary_of,
    history_of=history_of,
    usage_of=usage_of,
    picture_of=picture.picture_of,
    place_lines=line_chart,
)


def render_report(
    activity: Activity, title: str, notes: Sequence[str] = (), tuning: Mapping[str, Any] | None = None
) -> str:
    """One self-contained file. With `tuning`, templates/tuning.html comes first, and gets it under that name."""
    template = TEMPLATES.get_template("report.html")
    return template.render(activity=activity, title=title, notes=notes, tuning=tuning, policy=_REPORT_POLICY)
