"""Class names as people type them."""

import unicodedata

_STOPS = (".", "\u3002", "\u06d4", "\u0964")  # Also those of Chinese, Urdu and Hindi.
_UNSEEN = str.maketrans("\u00a0\u2007\u202f", "   ", "\u200b\u2060\ufeff")


def tidy_name(name: str) -> str:
    """Return a name without what nobody sees: no-break and zero-width spaces, and loose accents."""
    seen = name if name.isascii() else name.translate(_UNSEEN)
    return unicodedata.normalize("NFC", seen.strip())


def name_key(name: str) -> str:
    """Return what names share if they differ only in case, width, spacing or a final full stop."""
    folded = " ".join(unicodedata.normalize("NFKC", tidy_name(name)).casefold().split())
    stem = folded[:-1].rstrip()
    return stem if folded.endswith(_STOPS) and stem and not stem.endswith(_STOPS) else folded
