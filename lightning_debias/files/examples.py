"""The examples that are installed with the package."""

from pathlib import Path


def locate_example(config: str) -> str:
    """Find ``examples/...`` in the installed package when the working folder has no such file."""
    if config.startswith("examples/") and not Path(config).exists():
        package = Path(__file__).parent.parent
        for shipped in (package / config, package.parent / config):  # A wheel, or a checkout.
            if shipped.is_file():
                return str(shipped)
    return config
