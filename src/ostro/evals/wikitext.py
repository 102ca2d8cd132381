"""WikiText's pages, and the undoing of its word-level tokenization that published figures assume."""

import re

_BEFORE_A_TITLE = re.compile(r"\n(?= *= [^=\n].* = *$)", re.MULTILINE)
_MARKS = [(r"\(", r"\)"), (r"\[", r"\]"), (r"\{", r"\}"), ('"', '"'), ("'", "'")]


def pages(raw: str) -> list[str]:
    """Split the raw file as the published pages are: at any line like a top-level title, less its line end."""
    return [page for page in _BEFORE_A_TITLE.split(raw) if page.strip()]


def detokenize(page: str) -> str:
    """The order of these steps is part of the protocol."""
    page = page.replace("s '", "s'")
    for sign in "-,.":
        page = page.replace(f" @{sign}@ ", sign)
    for sign in ":;.!?,":
        page = page.replace(f" {sign} ", f"{sign} ")
    for opening, closing in _MARKS:
        page = re.sub(rf"({opening})\s*([^{closing}]*?)\s*({closing})", r"\1\2\3", page)
    for depth in (4, 3, 2):
        page = page.replace(" ".join("=" * depth), "=" * depth)
    for spaced, plain in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        page = page.replace(spaced, plain)
    return page
