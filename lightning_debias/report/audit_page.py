"""An audit's report: one HTML file that needs nothing else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_debias.report import audit_words as words


def render_page(
    metrics: Mapping[str, Any], exhibits: Mapping[str, Any], origin: words.Origin, pairs_file: Path
) -> str:
    """Return the page. Every name in it is escaped."""
    environment = Environment(
        loader=PackageLoader("lightning_debias.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "count": "{:,}".format}
    return environment.get_template("audit.html").render(
        audit=metrics,
        exhibits=exhibits,
        words=words,
        steps=words.next_steps(metrics, origin, pairs_file),
    )


def _percent(fraction: float | None, sign: str = "") -> str:
    return "\N{EN DASH}" if fraction is None else f"{100 * fraction:{sign}.1f}"
