"""Class names as people type them."""

import re
import unicodedata

_UNSEEN = str.maketrans("\u00a0\u2007\u202f", "   ", "\u200b\u2060\ufeff")


def tidy_name(name: str) -> str:
    """Return a name without what nobody sees: no-break and zero-width spaces, and loose accents."""
    return unicodedata.normalize("NFC", name.translate(_UNSEEN).strip())


def name_key(name: str) -> str:
    """Return what names share if they differ only in case, width, spacing or a final full stop."""
    folded = " ".join(unicodedata.normalize("NFKC", tidy_name(name)).casefold().split())
    return re.sub(r"(?<=[^.\s]) ?[.\u3002\u06d4\u0964]$", "", folded)
