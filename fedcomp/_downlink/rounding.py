"""Rounds one tensor as its plan says, and codes its difference from the version before."""

from typing import NamedTuple

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._content.movement import barely_differs
from fedcomp._control.plan import Reason, TensorPlan, Treatment
from fedcomp._lattice.fitting import cell_lattice, exact_lattice, fine_lattice
from fedcomp._lattice.lattices import EXACT, Cells
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._wire.bounds import write_bounds
from fedcomp._wire.frames import may_patch, write_patch

from .changes import Change, LatticeDelta, Patch


class Rounded(NamedTuple):
    """A tensor and the changes that lead to it. None among them means that it must go whole."""

    tensor: LatticeTensor
    changes: list[Change | None]


def rounded(
    x: Array,
    plan: TensorPlan,
    fine_bits: int,
    before: LatticeTensor | None,
    *,
    is_tried: bool = False,
) -> Rounded:
    """``before`` is whatever was last published under this name, of any type and shape.

    If it ``is_tried``, Rice codes have lately been found to suit its changes.
    """
    held = before if before and before.tensor_spec == TensorSpec.of(x) else None
    if held and _may_stay(x, plan, held):
        return Rounded(held, [])
    if not plan.content or plan.download is Treatment.EXACT:
        return _exact(x, held, before)
    old, content = held.lattice if held else None, plan.content
    bounds = write_bounds(content.low, content.high, x.dtype)
    if plan.download is Treatment.LOSSY and (
        cells := cell_lattice(x.dtype, content, plan.step, old)
    ):
        if held:
            return _moved(x, cells, bounds, held, plan, is_tried)
        return Rounded(LatticeTensor.nearest(x, cells, bounds), [None])
    largest_step = min(plan.step, 2 * content.spread * 2.0**-fine_bits)
    if (lattice := fine_lattice(x, fine_bits, largest_step, old)) == EXACT:
        return _exact(x, held, before)
    return _after(held, LatticeTensor.nearest(x, lattice, bounds))


def _may_stay(x: Array, plan: TensorPlan, held: LatticeTensor) -> bool:
    """Averaging shifts the last bits of a frozen tensor, which is not worth a download."""
    is_frozen = plan.download_reason is Reason.FROZEN and held.lattice == EXACT
    return is_frozen and tensors.can_round(held.values()) and barely_differs(x, held.values())


def _exact(x: Array, held: LatticeTensor | None, before: LatticeTensor | None) -> Rounded:
    new = LatticeTensor.nearest(x, exact_lattice(x))
    if before and may_patch(before.tensor_spec, new.tensor_spec) and new.digest != before.digest:
        return Rounded(new, [Patch(x.size, write_patch(x, before.values()))])
    return _after(held, new)


def _after(held: LatticeTensor | None, new: LatticeTensor) -> Rounded:
    if held and held.digest == new.digest:
        return Rounded(held, [])
    return Rounded(new, [LatticeDelta.between(held, new) if held else None])


def _moved(
    x: Array, cells: Cells, bounds: bytes, held: LatticeTensor, plan: TensorPlan, is_tried: bool
) -> Rounded:
    """A value that wavers at the edge of its cell would be sent again and again, so it may lag."""
    kernels, stays = backend.cpu(), cells == held.lattice
    old = held if stays else LatticeTensor(held.tensor_spec, cells, held.predict(cells))
    assert plan.content
    ends = cells.end_cells((plan.content.low, plan.content.high))
    where, moves = kernels.cell_moves(
        cells.evened(x), old.integers, cells.step, cells.has_zeros, plan.lag, ends
    )
    if stays and not len(where) and bounds == held.bounds:
        return Rounded(held, [])
    new = old.moved(cells, bounds, lambda integers: kernels.add_at(integers, where, moves))
    delta = LatticeDelta.of_moves(where, moves, new, stays=stays, is_tried=is_tried and stays)
    return Rounded(new, [delta])
