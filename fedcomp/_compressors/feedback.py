"""Error feedback around any compressor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedcomp_kernels.operands import Difference

from .. import _batches as batches
from .. import _tensors as tensors
from .._spec import register
from .._tensors import Shape, Tensor
from .base import Composite, Compressed, Compressor, from_spec, nested
from .job import Job


@register("feedback")
@dataclass(frozen=True, eq=False, repr=False)
class Feedback(Composite):
    """Compresses v = x + e with ``inner``, then keeps e = v - decoded in the caller's state.

    Without a state it is ``inner`` alone. A residual is dropped when its tensor changes shape.
    """

    inner: Compressor | str = "topk"

    def __post_init__(self) -> None:
        self._settle(inner=nested(self.inner))
        from_spec(self.inner)._require_signed("error feedback")

    def _method_for(self, name: str, shape: Shape) -> Compressor:
        return from_spec(self.inner)._method_for(name, shape)

    def _shared_parts(self) -> list[Compressor]:
        return from_spec(self.inner)._shared_parts()

    def _compress_model(self, model: Mapping[str, Tensor], job: Job) -> dict[str, Compressed]:
        inner = from_spec(self.inner)
        if job.state is None:
            return inner._compress_model(model, job)
        roundable = {
            name: model[name]
            for name, survey in batches.surveys(model).items()
            if tensors.in_lossy_range(survey.peak)
        }
        owed = _with_residuals(
            batches.solid(roundable), {n: job.state.get(job.slot(n)) for n in roundable}
        )
        sent = {name: tensors.cast(v, tensors.dtype_of(model[name])) for name, v in owed.items()}
        done = inner._compress_model({**model, **sent}, replace(job, scope=f"{job.scope}>"))
        for name, v in owed.items():
            done[name]._add_to(v, -1)
        job.state.update({job.slot(name): v for name, v in owed.items()})
        return done


def _with_residuals(
    model: Mapping[str, Tensor], residuals: Mapping[str, Tensor | None]
) -> dict[str, Tensor]:
    """Return each tensor plus its residual, as a new tensor of at least float32."""
    sums = {}
    for name, x in model.items():
        residual, shape = residuals[name], tuple(x.shape)
        if residual is None or tuple(residual.shape) != shape:
            sums[name] = x
        elif tensors.dtype_of(x) == np.float64:
            sums[name] = np.asarray(x + tensors.to_host(residual))
        else:
            owed = tensors.beside(tensors.cast(residual, tensors.FLOAT32), x)
            sums[name] = Difference(x.reshape(-1), owed.reshape(-1), -1, None, shape)
    away = batches.gather({name: v for name, v in sums.items() if not tensors.on_host(v)}, {})
    return {
        name: away[name].reshape(v.shape) if name in away else np.array(tensors.widen(v), order="C")
        for name, v in sums.items()
    }
