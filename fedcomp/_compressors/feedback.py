"""Error feedback around any compressor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Shape, Tensor
from fedcomp._spec.registry import register
from fedcomp_kernels.operands import Difference

from .base import Compressor, EncodedTensor, Wrapper, from_spec, nested, require_signed
from .context import EncodeContext


@register("feedback")
@dataclass(frozen=True, eq=False, repr=False)
class Feedback(Wrapper):
    """Compresses v = x + e with ``inner``, then keeps e = v - decoded in the caller's state.

    Without a state it is ``inner`` alone. A residual is dropped when its tensor changes shape.
    """

    inner: Compressor | str = "topk"

    def __post_init__(self) -> None:
        self._settle(inner=nested(self.inner))
        require_signed(from_spec(self.inner), "error feedback")

    def method_for(self, name: str, shape: Shape) -> Compressor:
        return from_spec(self.inner).method_for(name, shape)

    @property
    def tensor_methods(self) -> Sequence[Compressor]:
        return from_spec(self.inner).tensor_methods

    def compress_model(
        self, model: Mapping[str, Tensor], context: EncodeContext
    ) -> dict[str, EncodedTensor]:
        inner = from_spec(self.inner)
        if context.state is None:
            return inner.compress_model(model, context)
        roundable = {
            name: model[name]
            for name, stats in batches.magnitude_stats_all(model).items()
            if tensors.in_lossy_range(stats.peak)
        }
        owed = _with_residuals(
            batches.materialize(roundable),
            {n: context.state.get(context.slot(n)) for n in roundable},
        )
        sent = {name: tensors.cast(v, tensors.dtype_of(model[name])) for name, v in owed.items()}
        done = inner.compress_model({**model, **sent}, replace(context, scope=f"{context.scope}>"))
        for name, v in owed.items():
            done[name].add_to(v, -1)
        context.state.update({context.slot(name): v for name, v in owed.items()})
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
