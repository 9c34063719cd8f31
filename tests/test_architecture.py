import ast
import graphlib
import re
from pathlib import Path

import errfold

PACKAGE = Path(errfold.__file__).parent

# Each directory or top-level module may import only those before it.
LAYERS = """
    version messages errors runtime kernels grouping percentiles state metrics output formats
    sources plots cuda engine accumulator streams api custom_metric history tables pyinterpolate
    sklearn report public cli __main__ __init__
""".split()


def get_layer(module):
    return LAYERS.index(module.split(".")[0])


def build_import_graph():
    """Map each module of the package to those that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("errfold"):
                for alias in node.names:
                    target = f"{node.module}.{alias.name}".removeprefix("errfold.")
                    graph[name].add(target if target in paths else target.rpartition(".")[0])
    return graph


def test_imports_run_one_way():
    graph = build_import_graph()
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a cycle
    upward = [
        (module, target)
        for module, targets in graph.items()
        for target in targets
        if get_layer(target) > get_layer(module)
    ]
    assert not upward


def test_every_kernel_lies_where_the_cache_looks_for_changes():
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"@inline_function|@kernel|compile_kernel", path.read_text(encoding="utf-8")):
            is_watched = path.parent.name == "kernels" or path.stem.endswith("_kernels")
            assert is_watched, path


def test_a_plain_call_imports_only_what_it_uses(python):
    script = """
        import sys
        import errfold

        errfold.evaluate([1.0], [2.0])
        unused = {"grouping", "state", "formats", "tables", "percentiles", "cuda"}
        print([name for name in sorted(unused) if f"errfold.{name}" in sys.modules])
        """
    assert python(script) == "[]"


def test_optional_libraries_are_imported_on_first_use(python):
    script = """
        import sys
        import errfold, errfold.cli, errfold.pyinterpolate, errfold.sklearn

        errfold.evaluate([1.0], [2.0], by=["a"])
        heavy = {"pandas", "polars", "pyarrow", "matplotlib", "dask", "sklearn", "tqdm"}
        print(heavy & set(sys.modules))
        """
    assert python(script) == "set()"
