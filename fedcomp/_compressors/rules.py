"""Per-tensor rules: the first condition that holds chooses the compressor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Shape, Tensor
from fedcomp._spec import arguments
from fedcomp._spec.registry import Described, register

from .base import Compressor, EncodedTensor, Wrapper, from_spec, nested
from .context import EncodeContext
from .predicates import AllOf, Always, Never, NoSuffix, Predicate, Rank, Size, Suffix, predicate


@register("when")
@dataclass(frozen=True, eq=False, repr=False)
class When(Described):
    condition: Predicate | str
    use: Compressor | str

    def __post_init__(self) -> None:
        self._settle(condition=predicate(self.condition), use=nested(self.use))


@register("rules")
@dataclass(frozen=True, eq=False, repr=False, init=False)
class Rules(Wrapper):
    """A compressor by tensor: ``rules(when(condition, compressor), ..., otherwise=raw)``."""

    cases: tuple[When, ...]
    otherwise: Compressor

    def __init__(self, *cases: When, otherwise: Compressor | str = "raw") -> None:
        for case in cases:
            if not isinstance(case, When):
                raise ValueError(f"each rule must be when(condition, compressor), unlike {case}")
        self._settle(cases=cases, otherwise=nested(otherwise))

    @property
    def unbiased(self) -> bool:
        return all(choice.unbiased for choice in self._choices())

    def _choices(self) -> list[Compressor]:
        return [*(from_spec(case.use) for case in self.cases), self.otherwise]

    def _choice(self, name: str, shape: Shape) -> Compressor:
        chosen = (case.use for case in self.cases if predicate(case.condition).holds(name, shape))
        return from_spec(next(chosen, self.otherwise))

    def method_for(self, name: str, shape: Shape) -> Compressor:
        return self._choice(name, shape).method_for(name, shape)

    @property
    def tensor_methods(self) -> Sequence[Compressor]:
        return [method for choice in self._choices() for method in choice.tensor_methods]

    def compress_model(
        self, model: Mapping[str, Tensor], context: EncodeContext
    ) -> dict[str, EncodedTensor]:
        shares: dict[Compressor, dict[str, Tensor]] = defaultdict(dict)
        for name, x in model.items():
            shares[self._choice(name, tuple(x.shape))][name] = x
        total = max(1, sum(map(tensors.size_of, model.values())))
        done: dict[str, EncodedTensor] = {}
        for choice, share in shares.items():
            overhead = context.overhead * sum(map(tensors.size_of, share.values())) // total
            done |= choice.compress_model(share, replace(context, overhead=overhead))
        return done


@register("standard_policy")
def standard_policy(
    use: Compressor | str = "quantize",
    above: int | None = 4096,
    rank: int = 2,
    exclude: Sequence[str] | str = (),
    enabled: bool = True,
) -> Compressor:
    """Compresses large tensors of enough dimensions, except those with an excluded suffix."""
    switch = Always() if arguments.flag("enabled", enabled) else Never()
    return Rules(When(AllOf(switch, Size(above), Rank(rank), NoSuffix(*_listed(exclude))), use))


@register("allow_list")
def allow_list(
    use: Compressor | str = "quantize",
    suffixes: Sequence[str] | str = ("weight",),
    above: int | None = 4096,
) -> Compressor:
    """Compresses large tensors that have one of the suffixes."""
    return Rules(When(AllOf(Size(above), Suffix(*_listed(suffixes))), use))


def _listed(texts: Sequence[str] | str) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts
