"""Tells from content which sent model a reply's record goes with, where its name does not."""

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import stride_for
from fedcomp._arrays.tensors import Array, Model, Tensor, TensorSpec
from fedcomp._content.movement import was_nudged
from fedcomp._lattice.tensor import LatticeTensor, Version
from fedcomp._tuning import CONTENT
from fedcomp._uplink.terms import Terms

_SAMPLE = 2**11


def resembles(record: Model, sent: Version) -> bool:
    """Whether most of a record's values are those that were sent, or a nudge away from them."""
    alike = 0
    for name, x in record.items():
        if name in sent and sent[name].tensor_spec.shape == tuple(x.shape) and tensors.size_of(x):
            alike += tensors.size_of(x) * was_nudged(*_samples(x, sent[name]))
    return 2 * alike > sum(map(tensors.size_of, record.values()))


def trains_weights(record: Model, sent: Version, terms: Terms) -> bool:
    """Whether a record nudges a weight, or is a change to one."""
    for name, tensor_terms in terms.by_tensor(list(sent)).items():
        x = record.get(name)
        if (
            tensor_terms.is_weight
            and x is not None
            and tuple(x.shape) == sent[name].tensor_spec.shape
        ):
            new, old = _samples(x, sent[name])
            if (new != old).any() and (terms.are_changes or was_nudged(new, old)):
                return True
    return False


def may_be_rounded(record: Model, sent: list[Version]) -> bool:
    """Whether a record that has no counterpart is neither tiny nor a copy of a model.

    In a copy, even a fine error is large beside the update.
    """
    sizes = {name: TensorSpec.of(x).nbytes for name, x in record.items()}
    largest = {"": record[max(sizes, key=sizes.__getitem__)]}
    is_copy = any(resembles(largest, {"": held}) for model in sent for held in model.values())
    return sum(sizes.values()) > CONTENT.tiny_record and not is_copy


def _samples(x: Tensor, held: LatticeTensor) -> tuple[Array, Array]:
    stride = stride_for(held.tensor_spec.shape, _SAMPLE)
    pair = tensors.to_host(x.reshape(-1)[::stride]).astype(float), held.sample(stride)
    new, old = (values.clip(-1e100, 1e100) for values in pair)
    return new, old
