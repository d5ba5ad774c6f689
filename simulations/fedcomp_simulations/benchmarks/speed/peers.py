"""Other libraries' encoders. Each is None unless it is installed."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from fedcomp._arrays.tensors import Array
from fedcomp_simulations.benchmarks.nncodec import import_nncodec

from .checks import relative_error, require


def bitsandbytes_nf4(x: Any) -> Callable[[], object] | None:
    if not importlib.util.find_spec("bitsandbytes"):
        return None
    import torch

    functional, tensor = importlib.import_module("bitsandbytes.functional"), torch.as_tensor(x)

    def encode() -> Any:
        return functional.quantize_4bit(tensor, blocksize=64, quant_type="nf4")

    error = (functional.dequantize_4bit(*encode()).reshape(-1) - tensor).norm() / tensor.norm()
    require(error < 0.11, "bitsandbytes")
    return encode


def nncodec(x: Array) -> Callable[[], bytes] | None:
    """NNCodec at its defaults, with a step that gives a standard normal about a quarter bit."""
    if not importlib.util.find_spec("nncodec"):
        return None
    nnc = import_nncodec()
    model = {"layer.weight": x[: len(x) // 64 * 64].reshape(-1, 64)}

    def encode(arrays: dict[str, Array] = model) -> bytes:
        return bytes(nnc.compress(arrays, bitstream_path=None, qp=7, return_bitstream=True))

    few = {name: array[:1024] for name, array in model.items()}
    decoded = nnc.decompress(bytearray(encode(few)))["layer.weight"]
    require(relative_error(decoded, few["layer.weight"]) < 0.9, "NNCodec")
    return encode
