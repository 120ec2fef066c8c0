"""The pieces of an HTML page, in which a user's text stays text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

NO_NUMBER = "\N{EN DASH}"
_EMPTY = ("br", "img", "source")  # elements with no closing tag


class Markup(str):
    """HTML of our own. Every other string is escaped on its way into the page."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(c if isinstance(c, Markup) else escape(str(c)) for c in children)
    return Markup(f"<{name}{opening}>" + ("" if name in _EMPTY else f"{inner}</{name}>"))


def number(value: float) -> str:
    if not np.isfinite(value):
        return NO_NUMBER
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:z.4g}"


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def scrolling(content: Markup) -> Markup:
    """Let wide content scroll sideways. The style is inline, since a notebook has no sheet."""
    return tag("div", content, class_="scroll", style="overflow-x: auto")


def footnote(words: str) -> Markup:
    return tag("p", tag("small", words))


def table_of(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return scrolling(tag("table", tag("thead", head), tag("tbody", *body)))
