"""Tells from content which sent model a reply's record goes with, where its name does not."""

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Model, Tensor, TensorSpec
from fedcomp._rate.steps import stride_for

from . import structure, tensor_roles
from .lattice import EXACT, LatticeTensor, Version

_SAMPLE = 2**11


def resembles(record: Model, sent: Version) -> bool:
    """Whether most of a record's values are those that were sent, or a nudge away from them."""
    alike = 0
    for name, x in record.items():
        if name in sent and sent[name].tensor_spec.shape == tuple(x.shape) and tensors.size_of(x):
            alike += tensors.size_of(x) * _is_near(*_samples(x, sent[name]))
    return 2 * alike > sum(map(tensors.size_of, record.values()))


def is_trained(record: Model, sent: Version) -> bool:
    """Whether a weight of a record has been nudged, or is a small change to the one sent."""
    for name, x in record.items():
        held = sent.get(name)
        if not held or held.lattice == EXACT or held.tensor_spec.shape != tuple(x.shape):
            continue
        if tensor_roles.is_short(tuple(x.shape)) or not tensors.is_float(tensors.dtype_of(x)):
            continue
        new, old = _samples(x, held)
        is_small = tensor_roles.is_small(abs(new).sum(), abs(new - old).sum())
        if (new != old).any() and (is_small or _is_near(new, old)):
            return True
    return False


def may_be_rounded(record: Model, sent: list[Version]) -> bool:
    """Whether a record that has no counterpart holds neither statistics nor a copy of a weight.

    A small error can be magnified in the first, and is larger than an update in the second.
    """
    sizes = {name: TensorSpec.of(x).nbytes for name, x in record.items()}
    if 2 * sum(sizes[name] for name in structure.symmetric_names(record)) > sum(sizes.values()):
        return False
    largest = record[max(sizes, key=sizes.__getitem__)]
    return not any(resembles({"": largest}, {"": t}) for model in sent for t in model.values())


def _samples(x: Tensor, held: LatticeTensor) -> tuple[Array, Array]:
    stride = stride_for([held.integers], _SAMPLE)
    pair = tensors.to_host(x.reshape(-1)[::stride]), held.sample(stride)
    new, old = (values.real.astype(float).clip(-1e100, 1e100) for values in pair)
    return new, old


def _is_near(new: Array, old: Array) -> bool:
    return bool((new == old).all() or not tensor_roles.was_replaced(new, old))
