"""Every threshold has a test that fails without it."""

import ast
import dataclasses
from pathlib import Path

from fedcomp import _tuning


def test_every_threshold_is_guarded():
    guarded = {
        (type(getattr(_tuning, node.args[0].id)), keyword.arg)
        for path in Path(__file__).parent.rglob("test_*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "guards"
        for keyword in node.keywords
    }
    kinds = {type(x) for x in vars(_tuning).values() if dataclasses.is_dataclass(type(x))}
    assert {(kind, field.name) for kind in kinds for field in dataclasses.fields(kind)} == guarded
