"""Text that differs only in Unicode form, kind of space or surrounding spaces is one value."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# All of Unicode's white space, which ends at U+3000, and the spaces of no width.
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
# Such as the no-break space, which looks like a plain one between words.
_AS_SPACE = {ord(space): " " for space in _SPACES if unicodedata.category(space) == "Zs"}


def plain(text: str) -> str:
    """Return the one spelling that stands for all those of `text`.

    >>> plain("\\u00a0Zu\\u0308rich ") == "Z\\u00fcrich"
    True
    """
    return unicodedata.normalize("NFC", text).strip(_SPACES).translate(_AS_SPACE)


def plain_all(texts: Any) -> Any:
    """Return `plain` of each of an array or Index of `texts`: the same object if none changes."""
    if pd.api.types.infer_dtype(texts, skipna=False) != "string":
        return texts
    cells = pa.array(texts, pa.large_string())
    usual = pc.and_(pc.string_is_ascii(cells), pc.equal(pc.utf8_trim(cells, _SPACES), cells))
    if pc.all(usual).as_py():
        return texts
    result, odd = np.array(texts, object), ~np.asarray(usual)
    result[odd] = list(map(plain, result[odd]))
    return result


def unify(texts: pd.Index) -> pd.Index:
    """Return distinct `texts`, with those that stand in several spellings in the plain one.

    One that has a single spelling keeps it, so that the user can look it up as it is in the data.
    """
    if (keys := plain_all(texts)) is texts:
        return texts
    return texts.where(~pd.Index(keys).duplicated(keep=False), keys)


def respelt(found: Iterable[str], known: Sequence[str]) -> list[str]:
    """Return each of `found` as `known` spells it, if that has it."""
    spelling = {plain(text): text for text in known} | {text: text for text in known}
    return [spelling.get(text, spelling.get(plain(text), text)) for text in found]


def differing_in_case(texts: pd.Index) -> list[str]:
    """Return two of the distinct `texts` that differ only in case, or none."""
    if texts.inferred_type != "string":
        return []
    folded = pd.Index(pc.utf8_lower(pa.array(plain_all(texts), pa.large_string())).to_pandas())
    twice = folded[folded.duplicated()]
    return texts[folded == twice[0]][:2].tolist() if len(twice) else []
