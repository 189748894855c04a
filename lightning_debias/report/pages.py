"""Fill the templates. Each page is one HTML file that needs nothing else."""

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


def percent(fraction: float | None, sign: str = "") -> str:
    """Write a fraction in percent, or a dash if it is undefined."""
    return "\N{EN DASH}" if fraction is None else f"{100 * fraction:{sign}.1f}"
