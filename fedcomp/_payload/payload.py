"""Named arrays to self-contained bytes, and back."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from fedcomp._arrays.batches import find_ties
from fedcomp._arrays.tensors import Array, TensorSpec, as_tensor
from fedcomp._compressors.base import Compressor, EncodedTensor, from_spec
from fedcomp._compressors.context import EncodeContext, State
from fedcomp._spec import options
from fedcomp._wire.envelope import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_TENSORS,
    Kind,
    open_envelope,
    packed_length,
    seal,
)
from fedcomp._wire.fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_tensor_spec,
    reading,
)

from .methods import Methods, spec_to_send

_warn_once = functools.lru_cache(options.warn_if_little_is_dropped)


def encode(
    arrays: Mapping[str, Any],
    compressor: Compressor | str,
    *,
    seed: int | None = None,
    state: State | None = None,
) -> bytes:
    """Compress named arrays into bytes that :func:`decode` reads with nothing else.

    Parameters
    ----------
    arrays
        Names to NumPy arrays or torch tensors. CUDA tensors are compressed on their device.
        Integer, bool and non-finite tensors travel exactly, and equal tensors travel once.
    compressor
        A compressor, or a spec such as ``"quantize(bits=4)"``.
    seed
        The same seed gives the same bytes. Without one, each call draws fresh noise.
    state
        A dict that carries error feedback from call to call. It is updated in place.
    """
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError("encode takes a mapping from names (strings) to arrays, like a state_dict")
    compressor = from_spec(compressor)
    _warn_once(spec := spec_to_send(compressor))
    model = {name: as_tensor(name, value) for name, value in arrays.items()}
    ties = find_ties(model, compressor.method_for)
    headers = [[name, *TensorSpec.of(x).write(), 0] for name, x in model.items()]
    overhead = len(seal(Kind.TENSORS, [[spec], []])) + packed_length(headers)
    distinct = {name: x for name, x in model.items() if name not in ties}
    done = compressor.compress_model(
        distinct, EncodeContext.start(seed, state, model, overhead=overhead)
    )
    methods, position = Methods(), {name: i for i, name in enumerate(model)}
    for header, name in zip(headers, model, strict=True):
        header[-1] = position[ties[name]] if name in ties else methods.write(done[name])
    return seal(Kind.TENSORS, [methods.specs(), headers])


def decode(
    data: bytes,
    *,
    max_bytes: int = MAX_BYTES,
    max_tensors: int = MAX_TENSORS,
    max_depth: int = MAX_DEPTH,
) -> dict[str, Array]:
    """Return the arrays that :func:`encode` was given, in order. Raises :class:`PayloadError`.

    A few bytes can describe a huge tensor, so lower the limits for data that you do not trust.
    They are checked before any tensor is allocated.

    Parameters
    ----------
    max_bytes
        The most that the decoded arrays may take together, by default 64 GiB.
    max_tensors
        The most tensors, by default a million.
    max_depth
        How deeply the payload's lists may nest, by default 32.
    """
    return dict(Payload(data, max_bytes=max_bytes, max_tensors=max_tensors, max_depth=max_depth))


class Payload(Mapping[str, Array]):
    """The result of :func:`encode` as a read-only mapping, which decodes a tensor on each lookup.

    The checksum and structure are verified at once, under the limits of :func:`decode`.
    Raises :class:`PayloadError`.
    """

    def __init__(
        self,
        data: bytes,
        *,
        max_bytes: int = MAX_BYTES,
        max_tensors: int = MAX_TENSORS,
        max_depth: int = MAX_DEPTH,
    ) -> None:
        self._tensors = read_tensors(data, max_bytes, max_tensors, max_depth)

    def __getitem__(self, name: str) -> Array:
        compressed = self._tensors[name]
        with reading(f"tensor {name!r}"):
            return compressed.decode()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def read_tensors(
    data: bytes,
    max_bytes: int = MAX_BYTES,
    max_tensors: int = MAX_TENSORS,
    max_depth: int = MAX_DEPTH,
) -> dict[str, EncodedTensor]:
    """Verify a payload, without decoding it. Tied tensors are one object."""
    body = open_envelope(data, Kind.TENSORS, max_depth, max_tensors)
    specs, headers = expect_list(body, 2, "the body")
    if (count := len(expect(headers, list, "the tensors"))) > max_tensors:
        raise PayloadError(f"the payload has {count} tensors, and max_tensors is {max_tensors}")
    methods = Methods().learn(specs)
    found: dict[str, EncodedTensor] = {}
    earlier: list[EncodedTensor] = []
    for header in headers:
        name, dtype, shape, entry = expect_list(header, 4, "a tensor")
        with reading(f"tensor {expect(name, str, 'a name')!r}"):
            if name in found:
                raise PayloadError("its name appears twice")
            tensor_spec = read_tensor_spec(dtype, shape)
            if isinstance(entry, list):
                compressed = methods.read(entry, tensor_spec)
            else:
                compressed = earlier[expect_int(entry, 0, len(earlier) - 1, "its tie")]
            if compressed.tensor_spec != tensor_spec:
                raise PayloadError("it is tied to a tensor of another dtype or shape")
        earlier.append(compressed)
        found[name] = compressed
    if (size := sum(tensor.tensor_spec.nbytes for tensor in earlier)) > max_bytes:
        raise PayloadError(f"the payload decodes to {size} bytes, and max_bytes is {max_bytes}")
    return found
