"""Flower's records to arrays and payloads, and back."""

import ctypes
import functools
import io
from collections.abc import Mapping

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common.constant import ErrorCode

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import TensorSpec
from fedcomp._lattice.lattices import EXACT
from fedcomp._lattice.tensor import LatticeTensor, Version
from fedcomp._session.messages import Task
from fedcomp._wire.labels import (
    Opaque,
    as_real,
    is_complex,
    is_opaque,
    own_name,
    own_spec,
    own_values,
)
from fedcomp_kernels import parallel

from .lazy import NUMPY, LazyArray

# A client without the mod fails with an error that quotes this, which tells its user what to add.
STYPE = "fedcomp.compression_mod"
MISS_KEY = "fedcomp.miss"
# An empty record that the server adds to a query without arrays, so that the reply is compressed.
INVITATION_KEY = "fedcomp.invitation"
PARTITION_KEY = "partition-id"  # In a node's config, by Flower's convention.
# Where the legacy API puts the model, by type of message.
LEGACY_KEYS = {
    MessageType.TRAIN: "fitins.parameters",
    MessageType.EVALUATE: "evaluateins.parameters",
}
_TASKS = {
    MessageType.TRAIN: Task.TRAIN,
    MessageType.EVALUATE: Task.EVALUATE,
    MessageType.QUERY: Task.QUERY,
}
_NPY_START = np.lib.format.magic(1, 0)
_NOT_DONE = 3  # Any legacy status but OK puts a result among the failures.
# ``bytes(length)`` would fill them with zeros, and hold the GIL meanwhile.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def task_of(message: Message) -> Task:
    category = message.metadata.message_type.partition(".")[0]
    return _TASKS.get(category, Task.OTHER)


def channel(key: str) -> str:
    """Return the name under which a record's versions are kept."""
    return "parameters" if key in LEGACY_KEYS.values() else key


def pack(data: bytes, key: str = "payload") -> ArrayRecord:
    """One Array holds everything, because Flower spends kilobytes and two requests on each."""
    return ArrayRecord({key: Array(dtype="uint8", shape=(len(data),), stype=STYPE, data=data)})


def payloads(content: RecordDict) -> dict[str, bytes]:
    """Return the payload of each packed record."""
    return {
        name: array.data
        for name, record in content.array_records.items()
        if name != MISS_KEY
        for array in record.values()
        if array.stype == STYPE
    }


def miss_content(miss: bytes, answering: RecordDict | None) -> RecordDict:
    """Return a reply that holds a miss."""
    sent = [key for key in answering or () if key in LEGACY_KEYS.values()]
    if not sent:
        return RecordDict({MISS_KEY: pack(miss, MISS_KEY)})
    return _legacy_result(sent[0], ArrayRecord(), miss)


def answer(records: Mapping[str, ArrayRecord]) -> RecordDict:
    """Return a reply that holds only these records, each under the key of the one it answers."""
    if (key := LEGACY_KEYS[MessageType.TRAIN]) in records:
        return _legacy_result(key, records[key], None)
    return RecordDict(dict(records))


def _legacy_result(sent: str, record: ArrayRecord, miss: bytes | None) -> RecordDict:
    """A legacy server reads only what looks like a result."""
    result = sent.replace("ins.parameters", "res")
    code, message = (_NOT_DONE, "fedcomp: send again") if miss else (0, "")
    return RecordDict(
        {
            f"{result}.metrics": ConfigRecord({MISS_KEY: miss} if miss else {}),
            f"{result}.status": ConfigRecord({"code": code, "message": message}),
            f"{result}.num_examples": MetricRecord({"num_examples": 0}),
            f"{result}.loss": MetricRecord({"loss": 0.0}),
            f"{result}.parameters": record,
        }
    )


def refusal(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, f"fedcomp: {reason}"), reply_to=message)


def miss_in(content: RecordDict) -> bytes | None:
    """Undo :func:`miss_content`."""
    found = [array.data for array in content.array_records.get(MISS_KEY, {}).values()]
    legacy = (config.get(MISS_KEY) for config in content.config_records.values())
    return next((data for data in (*found, *legacy) if isinstance(data, bytes)), None)


def read(array: Array) -> tensors.Array:
    """Return an Array's values, without a copy if it holds them as ordinary bytes."""
    if isinstance(array, LazyArray) or array.stype != NUMPY:
        return array.numpy()
    if not array.data.startswith(_NPY_START):
        return array.numpy()
    start = len(_NPY_START)
    offset = start + 2 + int.from_bytes(array.data[start : start + 2], "little")
    shape, fortran, dtype = _read_npy_header(array.data[start:offset])
    if array.dtype == "bfloat16":  # The npy format stores it as anonymous bytes.
        dtype = tensors.dtype_named("bfloat16")
    flat = np.frombuffer(array.data, dtype, offset=offset)
    return flat.reshape(shape, order="F" if fortran else "C")


@functools.lru_cache(maxsize=4096)
def _read_npy_header(header: bytes) -> tuple[tensors.Shape, bool, tensors.DType]:
    """NumPy parses it as Python source, which takes longer than all else about a small array."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def to_arrays(
    record: ArrayRecord, *, live: bool = False, opaque: bool = False
) -> dict[str, tensors.Tensor] | None:
    """Return a record's arrays, or None if it holds nothing, or anything that cannot be given.

    They may be read-only. With ``live``, a model's own tensors are given as they are. With
    ``opaque``, an array that is not of a known dtype is given as bytes, under a label. A complex
    one is always given as pairs of reals, under a label.
    """
    arrays: dict[str, tensors.Tensor] = {}
    for name, array in record.items():
        if (x := _numeric(name, array, live)) is not None:
            arrays.update([as_real(name, x) if tensors.dtype_of(x).kind == "c" else (name, x)])
        elif opaque and array.stype != STYPE and len(data := array.data) <= tensors.MAX_VALUES:
            label = Opaque(name, array.dtype, tuple(array.shape), array.stype).label(len(data))
            arrays[label] = np.frombuffer(data, np.uint8)
        else:
            return None
    away = {n: x for n, x in arrays.items() if not (tensors.on_host(x) or tensors.is_operand(x))}
    arrays |= batches.fetch(away)
    # That is how the legacy API writes an empty list.
    return None if all(is_opaque(name) and not x.size for name, x in arrays.items()) else arrays


def _numeric(name: str, array: Array, live: bool) -> tensors.Tensor | None:
    source = array.source if live and isinstance(array, LazyArray) else None
    is_own = source is not None and not isinstance(source, LatticeTensor)
    try:
        return (
            None
            if name != own_name(name)
            else tensors.as_tensor(name, source if is_own else read(array), may_stay=True)
        )
    except (TypeError, ValueError, EOFError):
        return None


def from_version(version: Version) -> ArrayRecord:
    return lazy_record(
        {
            name: LazyArray(held.tensor_spec, functools.partial(_own_values, held), held)
            for name, held in version.items()
        }
    )


def lazy_record(arrays: Mapping[str, LazyArray]) -> ArrayRecord:
    """Return a record of these arrays, with any labelled one as the app made it."""
    record = ArrayRecord()
    for name, array in arrays.items():
        if is_opaque(name):
            found = Opaque.read(name, TensorSpec.of(data := array.numpy()))
            record[found.name] = Array(found.dtype, found.shape, found.stype, data.tobytes())
        elif is_complex(name):
            tensor_spec = own_spec(name, TensorSpec(np.dtype(array.dtype), tuple(array.shape)))
            record[own_name(name)] = LazyArray(
                tensor_spec, functools.partial(_complex, name, array)
            )
        else:
            record[name] = array
    return record


def _complex(name: str, pairs: LazyArray) -> tensors.Array:
    return own_values(name, pairs.numpy())


def _own_values(held: LatticeTensor) -> tensors.Array:
    return held.values().copy() if held.lattice == EXACT else held.values()


def to_array(x: tensors.Array) -> Array:
    """Return ``Array(x)``, with a single copy that lets other threads run."""
    header, flat = tensors.npy_header(TensorSpec.of(x)), tensors.patterns(x)
    # The file takes over these bytes, and gives them up again, without copying them.
    file = io.BytesIO(_unfilled_bytes(None, len(header) + x.nbytes))
    file.write(header)
    with file.getbuffer() as buffer:
        _copy(flat, np.frombuffer(buffer, flat.dtype, offset=len(header)))
    return Array(tensors.dtype_name(x.dtype), x.shape, NUMPY, file.getvalue())


def _copy(source: tensors.Array, target: tensors.Array) -> None:
    parallel.in_pieces(lambda at: np.copyto(target[at], source[at]), len(source))


def to_record(arrays: Mapping[str, tensors.Array]) -> ArrayRecord:
    return ArrayRecord({name: Array(x) for name, x in arrays.items()})


def replaced(content: RecordDict, records: Mapping[str, ArrayRecord]) -> RecordDict:
    """Return a copy with some records put in. All messages of a round share the original."""
    return RecordDict({**content, **records})


def serialised_bytes(record: ArrayRecord) -> int:
    return sum(x.nbytes if isinstance(x, LazyArray) else len(x.data) for x in record.values())


def shape_of(array: Array) -> tensors.Shape | None:
    """Return None for opaque bytes. The legacy API leaves the shape to the npy header."""
    if array.stype != NUMPY:
        return None
    try:
        return tuple(array.shape) if array.dtype else read(array).shape
    except (ValueError, EOFError):
        return None
