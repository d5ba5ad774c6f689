"""The seed, state and budget that travel with one call to compress."""

import numbers
import secrets
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _tensors as tensors
from .._tensors import Tensor
from .._wire.envelope import fingerprint
from .._wire.fields import Form
from .accord import Accord

State: TypeAlias = MutableMapping[str, Any]


@dataclass(frozen=True)
class Job:
    seed: int
    state: State | None = None
    overhead: int = 0  # Bytes of the payload that are not parts, for those that aim at a rate.
    strict: bool = False  # Whether to refuse non-finite input, rather than send it exactly.
    squeeze: float = 1  # The share of their bytes that those may spend, to meet a cap.
    scope: str = ""  # Keeps apart the state of compressors that are nested.
    # Every float tensor of the message, whether or not it needs compressing this time.
    sizes: Mapping[str, int] | None = None
    accord: Accord | None = None

    @classmethod
    def start(
        cls, seed: int | None, state: State | None, model: Mapping[str, Tensor], **options: Any
    ) -> "Job":
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be an integer or None, not {seed!r}")
        seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
        forms = {name: Form.of(x) for name, x in model.items()}
        sizes = {name: form.size for name, form in forms.items() if tensors.is_float(form.dtype)}
        return cls(seed, state, sizes=sizes, **options)

    def slot(self, name: str, role: str = "") -> str:
        """Return a key of the state. Whatever follows a NUL is not part of the tensor's name."""
        return f"{name}\0{self.scope}{role}" if self.scope or role else name

    def seed_for(self, name: str) -> int:
        return int.from_bytes(fingerprint(self.seed, name))
