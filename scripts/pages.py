"""Where the studies and benchmarks put their tables and figures."""

import os
import platform
import re
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

DOCS = Path(__file__).parents[1] / "docs"


def markdown(rows: list[dict]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{os.cpu_count()} cores ({named[1] if named else platform.machine()}), "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB, Python {platform.python_version()}"
    )


def peak_megabytes() -> float:
    """Return this process's peak resident memory. On Linux, ru_maxrss starts from the parent's."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


@dataclass(frozen=True)
class Page:
    """Tables are printed and figures go to `folder`; with `docs`, both go into the manual."""

    folder: Path
    docs: bool
    file: str = "paper.md"

    def table(self, name: str, text: str) -> None:
        """Put `text` between the comments `<!-- name -->` and `<!-- /name -->`."""
        print(text, end="\n\n", flush=True)
        if self.docs:
            page, start, end = DOCS / self.file, f"<!-- {name} -->", f"<!-- /{name} -->"
            before, rest = page.read_text().split(start)
            page.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")

    def figure(self, name: str, figure: Any) -> None:
        from PIL import Image

        path = (DOCS / "images" if self.docs else self.folder) / f"{name}.png"
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=100)
        with Image.open(path) as image:
            small = image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
        small.save(path, optimize=True)
        print(f"Wrote {path}", end="\n\n", flush=True)
