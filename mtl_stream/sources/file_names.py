"""What a file's name says: its format, its compression, or that it holds no rows."""

import re

FORMATS = {
    **dict.fromkeys(["csv", "tsv", "tab"], "CSV"),
    **dict.fromkeys(["parquet", "parq", "pq"], "Parquet"),
    **dict.fromkeys(["nc", "nc3", "nc4", "cdf", "netcdf"], "NetCDF"),
    **dict.fromkeys(["feather", "arrow", "arrows", "ipc"], "Feather"),
    **dict.fromkeys(["jsonl", "ndjson"], "JSON Lines"),
    **dict.fromkeys(["xlsx", "xlsm", "xls"], "Excel"),
    "dta": "Stata",
}
CODECS = {
    **{"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"},
    **{ending: ending for ending in ("bz2", "lz4", "xz", "zip")},
}
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")

# A backup keeps the stem of its original, by which the two are found to be one table.
_ENDINGS = re.compile(
    rf"(?:\.([a-z]+|nc[34]))??(?:\.({'|'.join(CODECS)}|snappy))?(?:\.(?:bak|old|orig|tmp)|~)?$",
    re.IGNORECASE,
)
# Documents, pictures, code, checksums, and what exporters and desktops leave beside data.
_NOTE = re.compile(
    r"(?:^|/)(?:(?:readme|licen[cs]e|copying|changelog|\w*sums)(?:\.txt)?|thumbs\.db)$"
    r"|manifest(?:\.json)?$"
    r"|\.(?:md|rst|pdf|docx?|pptx?|rtf|html?|png|jpe?g|gif|svg|py|r|rmd|do|sh|sql|ipynb|ya?ml|toml"
    r"|ini|cfg|xml|log|lock|dvc|crc|md5|sha\d+|metadata)$",
    re.IGNORECASE,
)
# Office's lock files, Hadoop's folder markers, and what our own writing leaves for a while.
_SCRATCH = re.compile(r"^~\$|_\$folder\$$|\.partial-[0-9a-f]+$|\.mtl-[a-z]+$")


def endings(name: str) -> tuple[str, str, str]:
    """Return a name's stem, its suffix, and the ending of its compression.

    >>> endings("2024/May.CSV.gz"), endings("000_0")
    (('2024/May', 'csv', 'gz'), ('000_0', '', ''))
    """
    match = _ENDINGS.search(name)
    assert match is not None
    return name[: match.start()], (match[1] or "").lower(), (match[2] or "").lower()


def is_note(name: str) -> bool:
    """Return whether the name is that of something other than a table, such as a README."""
    return _NOTE.search(name) is not None


def is_hidden(relative: str, marks: tuple[str, ...] = ("_", ".")) -> bool:
    """Return whether a path is a tool's own, such as `_SUCCESS`, `.crc` or `_temporary/`.

    The rule is pyarrow's, except that a partition such as `_year=2020/` holds data.
    """
    *folders, name = parts = relative.split("/")
    unkeyed = [name, *(folder for folder in folders if "=" not in folder)]
    return any(part.startswith(marks) for part in unkeyed) or any(map(_SCRATCH.search, parts))
