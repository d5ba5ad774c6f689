"""The server's side of one model, from round to round."""

from collections.abc import Mapping, Sequence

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
from .rebase import rebase_model
from .tensor_roles import Role
from .uplink.sampler import UpdateSampler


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
    """

    def __init__(
        self, key: str, slot: int, config: Config, planned_rounds: int | None, diagnosis: Diagnosis
    ) -> None:
        self.key, self.slot, self.name = key, slot, f"{key} (model {slot + 1})" if slot else key
        self._config, self._diagnosis = config, diagnosis
        self.publisher = Publisher(
            config.downlink_compressor, seed=config.seed or 0, finds_roles=not config.is_lossless
        )
        self.controller = config.controller(planned_rounds)
        self.sampler, self.norms, self._meter = UpdateSampler(), NormHistory(), NoiseMeter()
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
        self._given: Mapping[str, Array] = {}
        self._awaits_uploads = False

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
        costs = self._meter.update(stats)
        self.latest |= found
        self._stats |= stats
        self.costs |= costs
        if found:
            self.publisher.replied.roles = {name: role for name, (role, _) in found.items()}
        if self._training:
            self._diagnosis.note(self.name, *self._training, found, costs, self.drawn)
            self._training = None

    def plan(
        self, model: Mapping[str, Array], cohort: int, finished: Sequence[Traffic]
    ) -> RatePlan:
        """Return the rates for a batch of messages, of which ``cohort`` are for training."""
        self.close_round(model)
        if not self.publisher.last:
            floats = {name: x for name, x in model.items() if not tensor_roles.must_be_exact(x)}
            self.drawn = frozenset(random_start.untrained(floats))
        self.controller.observe(
            RoundStats(cohort, self._stats, self._downloads, finished, self.costs, self.drawn)
        )
        self._stats, self._downloads = {}, []
        if self._checkpoint_found is False:
            self.publisher.origin.clear()
        return self._config.override(self.controller.plan())

    def publish(
        self, model: Mapping[str, Array], plan: RatePlan, *, is_one_of_many: bool
    ) -> Publication:
        last = self.publisher.last
        if last and same_model(model, self._given):
            return last
        self._given = model
        # Replies that bypass fedcomp, as under stock SecAgg+, still have the rounding in them.
        if last and self._awaits_uploads and not is_one_of_many:
            model = rebase_model(model, last.version, last.exact)
        self._awaits_uploads = False
        exact = self._config.exact_names(self.key, model)
        return self.publisher.publish(
            model, plan.downlink, exact=exact, per_client_models=is_one_of_many
        )
