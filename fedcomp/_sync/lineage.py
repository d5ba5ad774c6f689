"""The server's side of one model, from round to round."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedcomp._arrays.tensors import Array
from fedcomp._rate.controller import RatePlan
from fedcomp._rate.noise import NoiseMeter
from fedcomp._rate.statistics import DownloadStats, NoiseCost, RoundStats, UpdateStats
from fedcomp._rate.traffic import Traffic

from . import random_start, tensor_roles
from .agreement import NormHistory
from .config import Config
from .diagnosis import Diagnosis
from .downlink.publication import Publication
from .downlink.publisher import Publisher, same_model
from .folding.state import Folding
from .rebase import rebase_model
from .tensor_roles import Role
from .uplink.guide import Protection
from .uplink.sampler import MOST_VALUES, UpdateSampler

# The bytes that are kept for each value that is measured, and for each tensor.
_STATISTICS, _BOOKKEEPING = 24, 4096


class Lineage:
    """Publishes a model's versions, and has a rate controller plan from what its replies show.

    Attributes
    ----------
    key, slot
        The name of its record, and where clients keep it under that name.
    drawn
        The tensors that started as a random draw, if nearly the whole model did.
    latest, costs
        Each tensor's role and statistics, and what noise costs it, as last seen.
    has_other_records
        Whether replies have come with a record that answers nothing.
    """

    def __init__(
        self,
        key: str,
        slot: int,
        config: Config,
        planned_rounds: int | None,
        diagnosis: Diagnosis,
        norms: NormHistory,
    ) -> None:
        self.key, self.slot, self.name = key, slot, f"{key} (model {slot + 1})" if slot else key
        self._config, self._diagnosis = config, diagnosis
        self.publisher = Publisher(
            config.downlink_compressor, seed=config.seed or 0, finds_roles=not config.is_lossless
        )
        self.controller = config.controller(planned_rounds)
        self.sampler = UpdateSampler(checks_mean=not config.requirements.known_aggregation)
        self.norms, self.meter, self.folding = norms, NoiseMeter(), Folding()
        self.latest: dict[str, tuple[Role, UpdateStats]] = {}
        self.costs: dict[str, NoiseCost] = {}
        # What the controller has not been told yet.
        self._stats: dict[str, UpdateStats] = {}
        self._downloads: list[DownloadStats] = []
        self.drawn: frozenset[str] = frozenset()
        # Whether any node that was asked had a part of the first model. None until one answers.
        self._checkpoint_found: bool | None = None
        # The round and the version that clients were last asked to train.
        self._training: tuple[int, Publication] | None = None
        # The model as the strategy gave it, and whether the last one was trained without uploads.
        self.given: Mapping[str, Array] = {}
        self._awaits_uploads = False
        self._first_round, self._is_past_first_training = math.inf, False
        # A model that is told from the first one only later has been trained, however it looks.
        self._is_first, self._serves_a_group = not slot, False
        self.has_other_records, self.is_one_shot = False, planned_rounds == 1

    def inherit(self, other: "Lineage") -> None:
        """Start from what replies have shown of a lineage that had this model among its own."""
        self.publisher.replied, self.controller, self.meter = copy.deepcopy(
            (other.publisher.replied, other.controller, other.meter)
        )
        self.drawn = other.drawn

    def serve_a_group(self, parent: "Lineage | None", *, is_first: bool) -> None:
        """Be one of many, and go on from the last version of any ``parent``."""
        self._is_first, self._serves_a_group = is_first, True
        self.publisher.least_history = 0
        if parent and parent.publisher.last:
            self.inherit(parent)
            self.publisher.go_on_from(parent.publisher)
            self.latest, self.costs, self.given = {**parent.latest}, {**parent.costs}, parent.given

    @staticmethod
    def most_bytes(model: Mapping[str, Array]) -> int:
        """Bound a group's memory: the exact model, the published one, history and statistics."""
        size, values = sum(x.nbytes for x in model.values()), sum(x.size for x in model.values())
        return 3 * size + _STATISTICS * min(values, MOST_VALUES) + _BOOKKEEPING * (len(model) + 4)

    def note_download(self, download: DownloadStats) -> None:
        self._downloads.append(download)

    def note_checkpoint(self, *, found: bool) -> None:
        self._checkpoint_found = self._checkpoint_found or found

    def note_training(self, round_index: int, publication: Publication) -> None:
        self._training, self._awaits_uploads = (round_index, publication), True

    def note_upload(self, round_index: int, publication: Publication) -> None:
        """Record that a reply has been put onto the exact model."""
        self._training, self._awaits_uploads = (round_index, publication), False

    def close_round(self, after: Mapping[str, Array]) -> None:
        """Judge the replies so far. ``after`` is the model that they led to, if that is known."""
        found = self.sampler.drain(after)
        stats = {name: tensor for name, (_, tensor) in found.items()}
        costs = self.meter.update(stats)
        if self.sampler.deltas.gains:
            self.folding.stop()
        self.latest |= found
        self._stats |= stats
        self.costs |= costs
        if found:
            self.publisher.replied.roles = {name: role for name, (role, _) in found.items()}
            self.publisher.replied.statistics = self._statistics(stats)
        if self._training:
            self._diagnosis.note(self.name, *self._training, found, costs, self.drawn)
            self._training = None

    def _statistics(self, stats: Mapping[str, UpdateStats]) -> set[str]:
        """Clients send statistics without noise, and need them back in the same way."""
        is_exact = not any(tensor.noise or tensor.is_weight for tensor in stats.values())
        is_chosen = self._config.protection is Protection.FULL
        is_replaced = any(tensor.is_replaced for tensor in stats.values())
        return set(stats) if is_exact and is_chosen and is_replaced else set()

    def plan(
        self, model: Mapping[str, Array], cohort: int, finished: Sequence[Traffic]
    ) -> RatePlan:
        """Return the rates for a batch of messages, of which ``cohort`` are for training."""
        # A group's next model may owe anything to the replies of other groups.
        self.close_round({} if self._serves_a_group else model)
        self._first_round = min(self._first_round, len(finished))
        self._is_past_first_training = not cohort or len(finished) > self._first_round
        if not self.publisher.last and self._is_first:
            floats = {name: x for name, x in model.items() if not tensor_roles.must_be_exact(x)}
            self.drawn = frozenset(random_start.untrained(floats))
            if self._config.may_fold and not self._serves_a_group:
                self.folding.offer(model, self.drawn - self._config.exact_names(self.key, model))
        measured = self._stats, self._downloads, finished, self.costs
        self.controller.observe(RoundStats(cohort, *measured, self.drawn, self.folding.candidates))
        self._stats, self._downloads = {}, []
        if self._checkpoint_found is False:
            self.publisher.origin.clear()
        plan = self._config.override(self.controller.plan())
        # A model that is only evaluated, or whose training cannot be measured, must arrive finely.
        needs = self._config.requirements
        if not cohort or needs.privacy_wrapper or needs.secure_sum:
            return replace(plan, downlink=replace(plan.downlink, first_step=None))
        return plan

    def adopt(self, model: Mapping[str, Array]) -> dict[str, Array]:
        """Judge a folded round, and return the tensors that clients will decode from its model."""
        self.close_round(model)
        adopted = self.folding.adopt(model)
        self.sampler.note_adoption(model, adopted)
        return adopted

    def publish(self, model: Mapping[str, Array], plan: RatePlan, *, is_query: bool) -> Publication:
        last = self.publisher.last
        # A model that comes back unchanged, such as a teacher, is frozen as a whole.
        again = self.publisher.is_rough and self._is_past_first_training
        if last and not again and same_model(model, self.given):
            return last
        self.given = model
        # Replies that bypass fedcomp, as under stock SecAgg+, still have the rounding in them.
        if last and self._awaits_uploads:
            model = rebase_model(model, last.version, last.exact)
        self._awaits_uploads = False
        exact = self._config.exact_names(self.key, model)
        target = replace(plan.downlink, has_values=is_query)
        if not self._is_first:
            target = replace(target, rough_step=0, first_step=None)
        return self.publisher.publish(
            model, target, exact=exact, adopted=self.folding.claim(model), again=again
        )
