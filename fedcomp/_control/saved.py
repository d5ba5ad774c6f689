"""A controller as plain data: what it has measured, without the model's values."""

from collections.abc import Mapping
from typing import Protocol

import msgspec
import numpy as np
from msgspec.structs import replace

from fedcomp._arrays.tensors import Array
from fedcomp._lattice.lattices import Stepped
from fedcomp._lattice.tensor import Version
from fedcomp._wire.fields import read_array, write_array

from .controller import Controller
from .history import Move, TensorHistory
from .plan import Conditions, Reason, RoundPlan, TensorPlan
from .response import Estimate, Probe


class _Tensor(msgspec.Struct, array_like=True):
    """The fields of a TensorHistory, and the reason and the step of its latest download."""

    was_integer: bool
    began_at_zero: bool
    move: Move | None
    still_rounds: int
    response: Estimate
    exact_rounds: int
    times_solved: int
    probe: bytes | None
    reason: str
    step: float


class SavedController(msgspec.Struct):
    tensors: dict[str, _Tensor]
    clients: float
    is_trained: bool


class _Published(Protocol):
    @property
    def exact(self) -> Mapping[str, Array]: ...

    @property
    def version(self) -> Version: ...


def saved_controller(found: Controller, plan: RoundPlan, *, with_probes: bool) -> SavedController:
    tensors = {
        name: _Tensor(
            x.was_integer,
            x.began_at_zero,
            x.move,
            x.still_rounds,
            x.response,
            x.exact_rounds,
            x.times_solved,
            write_array(np.concatenate(x.probe)) if x.probe and with_probes else None,
            plan.tensors[name].download_reason.name,
            plan.tensors[name].step,
        )
        for name, x in found.tensors.items()
    }
    return SavedController(tensors, found.clients, found.is_trained)


def restored_controller(saved: SavedController, last: _Published) -> Controller:
    """The published values stand in for the model's, until :meth:`Controller.resumed` is called."""

    def history(name: str, x: _Tensor) -> TensorHistory:
        lattice = last.version[name].lattice
        blank = TensorHistory(
            last.exact[name],
            None,
            was_integer=x.was_integer,
            began_at_zero=x.began_at_zero,
            move=x.move,
            still_rounds=x.still_rounds,
            response=x.response,
            exact_rounds=x.exact_rounds,
            times_solved=x.times_solved,
        )
        if x.probe:
            rows = read_array(x.probe, np.float32, len(x.probe) // 4, "a sample").reshape(3, -1)
            blank = replace(blank, probe=Probe(*rows))
        return blank.with_values(
            blank.values, lattice.scales if isinstance(lattice, Stepped) else None
        )

    items = saved.tensors.items()
    plans = {name: TensorPlan(Reason[x.reason], Reason[x.reason], step=x.step) for name, x in items}
    return Controller(
        {name: history(name, x) for name, x in items},
        saved.clients,
        saved.is_trained,
        RoundPlan(Conditions(), plans, 0),
    )
