"""Stored payloads decode to the same bits as when they were written. A missing one is a failure."""

import json
from base64 import b64decode

import msgpack
import pytest
from freeze import CASES, FOLDER, digest

import fedcomp

FROZEN = {name: json.loads((FOLDER / name).read_text()) for name in CASES}


@pytest.mark.parametrize(
    ("file", "case"), [(file, case) for file in CASES for case in CASES[file] | FROZEN[file]]
)
def test_payloads(file, case):
    frozen = FROZEN[file][case]
    assert digest(fedcomp.decode(b64decode(frozen["payload"]))) == frozen["decoded"]


def parts_in(file):
    for frozen in FROZEN[file].values():
        ((*_, (method, *parts)),) = msgpack.unpackb(b64decode(frozen["payload"]))[3][1]
        if method:  # Method 0 is raw, which takes over where a method would be longer.
            yield parts


def coder_of(data):
    if isinstance(data, list):
        return "segments"
    return {b"\xc0": "table", b"\xc1": "matrix", b"\xc2": "Rice"}.get(data[:1], "range")


def test_the_fixtures_have_every_lattice_and_coder_of_auto():
    found = set()
    for is_double, lattice, data in parts_in("auto-v1.json"):
        if lattice == 0:
            found.add("frames" if isinstance(data[0], list) else "bytes")
        elif isinstance(lattice, int):
            found |= {("uniform" if lattice > 0 else "unsigned", is_double), coder_of(data)}
        else:
            found.add((("scaled", "signed")[lattice[0]], is_double))
    lattices = {(kind, False) for kind in ("uniform", "unsigned", "scaled", "signed")}
    lattices |= {("uniform", True), ("signed", True)}
    assert found >= {*lattices, "frames", "range", "table", "matrix", "segments"}


def test_the_fixtures_have_every_part_of_a_sketch():
    *_, (*_, rice) = parts_in("large-v1.json")
    *_, (_, columns, _, scales, outliers, _), _ = parts_in("coders-v1.json")
    assert coder_of(rice) == "Rice"
    assert 64 * columns < 100 * 120 / 2
    assert all(scales)
    assert outliers
