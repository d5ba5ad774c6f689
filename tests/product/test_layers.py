"""Imports point one way, as the architecture page says."""

import ast
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each may import only those before it.
LAYERS = [
    "fedcomp_kernels",
    *(f"fedcomp.{name}" for name in ("_words", "_spec_parser", "_spec", "_tensors", "_batches")),
    *(f"fedcomp.{name}" for name in ("_wire", "_compressors", "_entries", "_payload", "_files")),
    *(f"fedcomp.{name}" for name in ("_summation", "_transfer", "_catalog", "_trial")),
    *("fedcomp._sync", "fedcomp._secure", "fedcomp_client", "fedcomp_server", "fedcomp"),
    *("fedcomp.testing", "fedcomp_simulations", "fedcomp._cli", "fedcomp.__main__"),
]


def layer(module):
    parts = module.split(".")
    return next(LAYERS.index(name) for name in (".".join(parts[:2]), parts[0]) if name in LAYERS)


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_a_higher_layer():
    edges = []
    for folder in ROOT, *(ROOT / name for name in ("kernels", "client", "server", "simulations")):
        for path in folder.glob("fedcomp*/**/*.py"):
            *package, name = path.relative_to(folder).with_suffix("").parts
            found = imports(path, ".".join(package))
            edges += [(".".join([*package, name]), to) for to in found if to.startswith("fedcomp")]
    assert len(edges) > 500
    assert [(module, to) for module, to in edges if layer(to) > layer(module)] == []
