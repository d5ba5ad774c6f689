"""Per-tensor rules: the first condition that holds chooses the compressor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .. import _tensors as tensors
from .._spec import Described, register
from .._tensors import Shape, Tensor
from . import arguments
from .base import Composite, Compressed, Compressor, from_spec, nested
from .job import Job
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
class Rules(Composite):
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

    def _method_for(self, name: str, shape: Shape) -> Compressor:
        return self._choice(name, shape)._method_for(name, shape)

    def _unsigned_part(self) -> Compressor | None:
        return next(filter(None, (choice._unsigned_part() for choice in self._choices())), None)

    def _shared_parts(self) -> list[Compressor]:
        return [part for choice in self._choices() for part in choice._shared_parts()]

    def _compress_model(self, model: Mapping[str, Tensor], job: Job) -> dict[str, Compressed]:
        shares: dict[Compressor, dict[str, Tensor]] = defaultdict(dict)
        for name, x in model.items():
            shares[self._choice(name, tuple(x.shape))][name] = x
        total = max(1, sum(map(tensors.size_of, model.values())))
        done: dict[str, Compressed] = {}
        for choice, share in shares.items():
            overhead = job.overhead * sum(map(tensors.size_of, share.values())) // total
            done |= choice._compress_model(share, replace(job, overhead=overhead))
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
