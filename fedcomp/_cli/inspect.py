"""Show where a payload's bytes go, tensor by tensor."""

import argparse
from pathlib import Path
from typing import Any

from fedcomp._compressors.base import EncodedTensor
from fedcomp._payload.payload import read_tensors

from . import inputs
from .text import print_json, print_table, rounded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("payload", type=Path, help="a file from `fedcomp encode` or fedcomp.encode")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> None:
    payload, total = inputs.payload_in(arguments.payload, read_tensors)
    found = _tensors(payload)
    values = sum(tensor["values"] for tensor in found)
    headers = total - sum(tensor["bytes"] for tensor in found)
    ratio = 4 * values / total
    if arguments.json:
        figures = {"bytes": total, "header_bytes": headers, "values": values, "ratio": ratio}
        print_json({**figures, "tensors": found})
        return

    def cells(size: int, count: int) -> list[str]:
        return [f"{size:,}", f"{size / total:.1%}", rounded(8 * size / count) if count else ""]

    rows = [["Tensor", "Type", "Shape", "Bytes", "Share", "Bits/value", "Method"]]
    for tensor in found:
        tie, shape = tensor["tied_to"], "x".join(map(str, tensor["shape"])) or "scalar"
        method = tensor["method"] if tie is None else f"the same as {tie}"
        sizes = cells(tensor["bytes"], tensor["values"])
        rows.append([tensor["name"], tensor["dtype"], shape, *sizes, method])
    rows.append(["(headers)", "", "", *cells(headers, 0), "names, shapes, specs and the checksum"])
    rows.append(["(total)", "", "", *cells(total, values), f"{rounded(ratio)}x against float32"])
    print_table("<<<>>><", rows)


def _tensors(payload: dict[str, EncodedTensor]) -> list[dict[str, Any]]:
    found = []
    firsts: dict[int, str] = {}
    for name, compressed in payload.items():
        first = firsts.setdefault(id(compressed), name)
        found.append(
            {
                "name": name,
                "dtype": compressed.tensor_spec.dtype.name,
                "shape": list(compressed.tensor_spec.shape),
                "values": compressed.tensor_spec.size,
                "bytes": compressed.nbytes if first == name else 0,
                "method": str(compressed.method),
                "tied_to": None if first == name else first,
            }
        )
    return found
