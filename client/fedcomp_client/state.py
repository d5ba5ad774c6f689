"""What a client remembers between messages, kept in or named by Flower's ``context.state``."""

from dataclasses import dataclass, field
from logging import WARNING
from typing import Any, TypeAlias

import numpy as np
from flwr.app import ConfigRecord, Context
from flwr.common import log

from fedcomp._batches import fetch
from fedcomp._sync.lattice import Held, Version, digest_of, layout_of, read_lattice
from fedcomp._sync.layout import read_layout, write_layout
from fedcomp._tensors import Tensor
from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import Form, PayloadError, expect, reading

from . import spill

_KEY = "fedcomp"
# A SuperNode has seconds to save a context, and drops all of it, the user's part too, if it fails.
_MOST_IN_CONTEXT = 2**23

Residuals: TypeAlias = dict[str, Tensor]


@dataclass
class Memory:
    """For one channel: the version held, and the uplink's error feedback.

    Residuals are kept under the nonce of the upload that left them. Until the server says whether
    the last upload arrived, the ones from before it are kept too.
    """

    version: Version = field(default_factory=dict)
    residuals: dict[int | None, Residuals] = field(default_factory=dict)

    @property
    def digest(self) -> bytes | None:
        return digest_of(self.version) if self.version else None

    def branch(self, received: int | None, nonce: int) -> "Memory":
        """Start from the residuals of the last upload that arrived, whatever was saved since."""
        owed = self.residuals.get(received, {})
        return Memory(self.version, {received: owed, nonce: dict(owed)})


def load(context: Context, key: str) -> Memory:
    """Return what is remembered of a record. Damaged state is dropped; the server sends again."""
    record = context.state.get(_KEY)
    stored = record.get(key) if isinstance(record, ConfigRecord) else None
    if stored is None:
        return Memory()
    try:
        with reading("fedcomp's saved state is unusable, so the model will be downloaded whole"):
            data = spill.read(str(stored)) if spill.is_token(stored) else stored
            run_id, layout_field, fields, owed = unseal(expect(data, bytes, "it"), Kind.STATE, 4)
            layout = read_layout(layout_field, {})
            held: list[Held] = []
            for form, item in zip(layout.values(), fields, strict=True):
                held.append(held[item] if isinstance(item, int) else _read_held(item, form))
            residuals = {
                nonce: {name: expect(x, np.ndarray, "a residual") for name, x in pairs}
                for nonce, pairs in owed
            }
            # Runs in one series inherit state, but one run's rounding errors are not another's.
            return Memory(
                dict(zip(layout, held, strict=True)), residuals if run_id == context.run_id else {}
            )
    except PayloadError as error:
        log(WARNING, "%s", error)
        return Memory()


def save(context: Context, key: str, memory: Memory) -> None:
    record = context.state.setdefault(_KEY, ConfigRecord())
    if not isinstance(record, ConfigRecord):
        log(WARNING, "fedcomp keeps no state, since the app uses context.state[%r]", _KEY)
        return
    data, before = _write(memory, context.run_id), record.pop(key, None)
    token = str(before) if spill.is_token(before) else None
    others = sum(len(value) for value in record.values() if isinstance(value, bytes))
    if len(data) + others <= _MOST_IN_CONTEXT:
        record[key] = data
    else:
        try:
            record[key] = spill.write(data, token)
            return
        except (OSError, RuntimeError) as error:  # The second is for a user without a home.
            log(
                WARNING,
                "fedcomp could not save its state, so the next download will be whole (%s). "
                "Set FEDCOMP_STATE_DIR to a folder that can be written.",
                error,
            )
    if token:
        spill.remove(token)


def forget(context: Context, prefix: str) -> None:
    """Remove what is remembered under every key with this start."""
    record = context.state.get(_KEY)
    if isinstance(record, ConfigRecord):
        for key in [key for key in record if key.startswith(prefix)]:
            if spill.is_token(stored := record.pop(key)):
                spill.remove(str(stored))


def _write(memory: Memory, run_id: int) -> bytes:
    firsts: dict[int, int] = {}
    fields: list[Any] = []
    for position, held in enumerate(memory.version.values()):
        first = firsts.setdefault(id(held), position)
        fields.append(first if first != position else [held.lattice, held.integers])
    owed = [
        [nonce, [[name, x] for name, x in fetch(residuals).items() if x.any()]]
        for nonce, residuals in memory.residuals.items()
        if residuals
    ]
    return seal(Kind.STATE, [run_id, write_layout(layout_of(memory.version), {}), fields, owed])


def _read_held(item: list[Any], form: Form) -> Held:
    return Held(form, read_lattice(item[0], form), expect(item[1], np.ndarray, "the integers"))
