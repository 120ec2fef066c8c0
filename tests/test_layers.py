"""Imports point against the flow of the data, and never in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import mtl_stream

PACKAGE = Path(mtl_stream.__file__).parent

# Each part may import those before it. `streaming` makes summaries and `fitting` makes a model, so
# each follows that record's definition. `__init__` loads the public names on first use.
ORDER = """errors extras memory options blas cores accelerate families stages columns io formula
sources summaries streaming mixed further drift fusion mixture model fitting predict glm ipd
report suppliers api comparison sklearn datasets cli __main__ __init__""".split()  # noqa: SIM905
ARRAYS_ONLY = {"mixed", "fusion", "mixture"}

# Optional, or slow to import and needed by few runs. Only these are imported inside a function.
LATE = """xarray zarr distributed matplotlib polars tqdm pyarrow.parquet dask.array scipy.sparse
scipy.optimize numba.core mtl_stream.cli.commands mtl_stream.sources.parquet_file
mtl_stream.sources.xarray_data mtl_stream.sources.zarr_store aiohttp
mtl_stream.io.web mtl_stream.formula.kernels scipy.interpolate threadpoolctl""".split()  # noqa: SIM905

TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """Yield the full name of all that `tree` imports, for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def own_modules(tree):
    """Return the package's modules that `tree` imports, other than its lazy root."""
    found = set()
    for name in imports(tree):
        parent = name.rpartition(".")[0]
        tries = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        found.add(next((module for module in tries if module in TREES), None))
    return found - {None, "mtl_stream.__init__"}


def part(module):
    return module.split(".")[1]


def test_imports_follow_the_layers():
    assert not [
        (module, other)
        for module, tree in TREES.items()
        for other in own_modules(tree)
        if ORDER.index(part(other)) > ORDER.index(part(module))
    ]


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: own_modules(tree) for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_the_estimators_know_nothing_of_rows():
    about_rows = ("dask", "zarr", "pandas", "mtl_stream.sources", "mtl_stream.formula")
    assert not [
        (module, name)
        for module, tree in TREES.items()
        for name in imports(tree)
        if part(module) in ARRAYS_ONLY and name.startswith(about_rows)
    ]


def test_a_function_imports_only_what_is_optional_or_slow():
    assert not [
        (module, name)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        for name in imports(node)
        if not name.startswith(tuple(LATE))
    ]
