"""PyTorch models to ArrayRecords and back, without a detour through the host."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord

from fedcomp._arrays import backend, batches, tensors
from fedcomp._arrays.tensors import TensorSpec
from fedcomp._flower.lazy import LazyArray
from fedcomp._flower.records import read
from fedcomp._lattice.tensor import LatticeTensor, Version
from fedcomp_kernels.operands import Centres

from . import devices

if TYPE_CHECKING:
    import torch


def from_state_dict(state_dict: Mapping[str, Any]) -> ArrayRecord:
    """Use in place of ``ArrayRecord(model.state_dict())``.

    The tensors are not copied: :func:`compression_mod` compresses them where they are, so do not
    change the model before the reply has been returned. To anything else the record is an
    ordinary one, in which bfloat16 appears as float32.
    """
    record = ArrayRecord()
    for name, value in state_dict.items():
        tensors.check(name, value)
        tensor_spec = TensorSpec.of(value)
        shown = (
            tensor_spec.widened()
            if tensors.dtype_name(tensor_spec.dtype) == "bfloat16"
            else tensor_spec
        )
        record[name] = LazyArray(shown, functools.partial(_copy, name, value, shown), value)
    return record


def to_state_dict(
    record: ArrayRecord, device: "torch.device | str" = "cpu"
) -> "dict[str, torch.Tensor]":
    """Use in place of ``record.to_torch_state_dict()``, to get the tensors on ``device``.

    A model that fedcomp delivered crosses to a GPU as its integers, and is expanded there.
    Strategies turn counters into float64, so a device without that type gets float32.
    """
    import torch

    marker = torch.empty(1, dtype=torch.float32, device=device)
    sources = {name: getattr(array, "source", None) for name, array in record.items()}
    found = {}
    if not tensors.on_host(tensors.as_tensor("device", marker)):
        held = {name: x for name, x in sources.items() if isinstance(x, LatticeTensor)}
        found = _expanded(held, marker)
    for name in record.keys() - found.keys():
        x = tensors.to_torch(read(record[name]))
        if x.dtype in (torch.float64, torch.complex128) and not _has_float64(device):
            x = x.to(torch.complex64 if x.is_complex() else torch.float32)
        found[name] = x.to(device)
    return {name: found[name] for name in record}


def _expanded(version: Version, marker: Any) -> dict[str, Any]:
    """Return the tensors that can cross to a marker's GPU together, without a wait."""
    operands: dict[str, Any] = {
        name: held.values().reshape(-1) if held.centres is None else held.centres
        for name, held in version.items()
        if held.tensor_spec.dtype.kind in "bif"
    }
    device = devices.use(marker.device)
    for name, held in version.items():
        if (resident := device.take(held)) is not None:
            operands[name] = replace(operands[name], integers=resident)
    placed = batches.place(operands, dict.fromkeys(operands, marker))
    compact = {name: x for name, x in placed.items() if isinstance(x, Centres)}
    expanded = backend.gpu().gather(list(compact.values()), [None] * len(compact))
    # A view would keep all the integers on the device, for as long as the app keeps the tensor.
    flat = {name: x.clone() for name, x in placed.items() if name not in compact}
    flat.update(zip(compact, expanded, strict=True))
    return {name: x.view(version[name].tensor_spec.shape) for name, x in flat.items()}


def _has_float64(device: "torch.device | str") -> bool:
    import torch

    kind = torch.device(device).type
    return bool(
        torch.xpu.get_device_properties(device).has_fp64 if kind == "xpu" else kind != "mps"
    )


def _copy(name: str, value: object, shown: TensorSpec) -> tensors.Array:
    return tensors.to_host(tensors.as_tensor(name, value)).astype(shown.dtype)
