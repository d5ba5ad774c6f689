"""The seed, state and budget that travel with one call to compress."""

import numbers
import secrets
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Tensor, TensorSpec
from fedcomp._wire.envelope import fingerprint

from .shared_norm import SharedNorm

State: TypeAlias = MutableMapping[str, Any]


class Slot(NamedTuple):
    """A key of a client's state: the tensor, and what is kept for it by which compressor."""

    tensor: str
    role: str = ""


def _text_key(tensor: str, role: str) -> str:
    """A caller's own state has text keys, so that it can be saved anywhere. None is taken apart."""
    return f"{tensor}\0{role}" if role else tensor


@dataclass(frozen=True)
class EncodeContext:
    seed: int
    state: MutableMapping[Any, Any] | None = None
    overhead: int = 0  # Bytes of the payload that are not parts, for those that aim at a rate.
    strict: bool = False  # Whether to refuse non-finite input, rather than send it exactly.
    squeeze: float = 1  # The share of their bytes that those may spend, to meet a cap.
    scope: str = ""  # Keeps apart the state of compressors that are nested.
    # Every float tensor of the message, whether or not it needs compressing this time.
    sizes: Mapping[str, int] | None = None
    shared_norm: SharedNorm | None = None
    # For methods with one step: a tensor's multiple of it.
    step_scales: Mapping[str, float] = field(default_factory=dict)
    make_key: Callable[[str, str], Hashable] = _text_key

    @classmethod
    def start(
        cls,
        seed: int | None,
        state: MutableMapping[Any, Any] | None,
        model: Mapping[str, Tensor],
        **options: Any,
    ) -> "EncodeContext":
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be an integer or None, not {seed!r}")
        seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
        tensor_specs = {name: TensorSpec.of(x) for name, x in model.items()}
        sizes = {
            name: tensor_spec.size
            for name, tensor_spec in tensor_specs.items()
            if tensors.is_float(tensor_spec.dtype)
        }
        return cls(seed, state, sizes=sizes, **options)

    def slot(self, name: str, role: str = "") -> Hashable:
        """Return the key of the state under which to keep something for a tensor."""
        return self.make_key(name, self.scope + role)

    def seed_for(self, name: str) -> int:
        return int.from_bytes(fingerprint(self.seed, name))
