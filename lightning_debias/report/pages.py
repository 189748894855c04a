"""Fill the templates. Each page is one HTML file that needs nothing else."""

from html import escape
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    """Return a page. Every name in it is escaped."""
    environment = Environment(
        loader=PackageLoader("lightning_debias.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "count": "{:,}".format}
    return environment.get_template(template).render(**values)


def notebook_view(result: object, page: str | None = None) -> str:
    """Return a result's printed form as HTML, above its page if it has one.

    The page is in a frame, which keeps its styles and script apart from the notebook's.
    """
    text = f'<pre style="white-space: pre-wrap">{escape(repr(result))}</pre>'
    if page is None:
        return text
    return (
        f"{text}<details><summary>The whole report</summary>"
        '<iframe title="Report" sandbox="allow-scripts" style="width: 100%; height: 40rem" '
        f'srcdoc="{escape(page)}"></iframe></details>'
    )


def percent(fraction: float | None, sign: str = "") -> str:
    """Write a fraction in percent, or a dash if it is undefined."""
    return "\N{EN DASH}" if fraction is None else f"{100 * fraction:{sign}.1f}"
