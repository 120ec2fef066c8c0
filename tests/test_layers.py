"""Imports point against the flow of the data."""

import ast
from pathlib import Path

import mtl_stream

# Each part may import those before it. `streaming` makes summaries, so it follows their definition.
ORDER = [
    "sources",
    "formula",
    "summaries",
    "streaming",
    "mixed",
    "fusion",
    "glm",
    "results",
    "api",
    "ipd",
    "datasets",
    "cli",
]
ARRAYS_ONLY = {"mixed", "fusion"}


def imports(path):
    """Yield the modules that a file imports when it runs."""
    nodes = list(ast.parse(path.read_text()).body)
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes.extend(ast.iter_child_nodes(node))


def test_imports_follow_the_layers():
    root, wrong = Path(mtl_stream.__file__).parent, []
    for path in root.glob("*/*.py"):
        own = path.parent.name
        for module in imports(path):
            package, part = [*module.split("."), ""][:2]
            later = package == "mtl_stream" and part in ORDER[ORDER.index(own) + 1 :]
            about_rows = package in ("dask", "zarr", "pandas") or part in ("sources", "formula")
            if later or (own in ARRAYS_ONLY and about_rows):
                wrong.append((str(path.relative_to(root)), module))
    assert not wrong
