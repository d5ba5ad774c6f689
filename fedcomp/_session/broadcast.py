"""One published model on its way to the clients of one batch, and their answers to it."""

from dataclasses import dataclass, field

from fedcomp._downlink.message import write_delta
from fedcomp._downlink.publication import Inventory, Publication
from fedcomp._telemetry.ledger import Ledger, Spent
from fedcomp._uplink.fields import UploadBody
from fedcomp._uplink.mean import RunningMean
from fedcomp._uplink.reader import Upload
from fedcomp._uplink.reply import LazyTensor, checked_update
from fedcomp._uplink.terms import Terms
from fedcomp._wire.envelope import Kind, seal

from .agreement import NormAgreement
from .model import TrackedModel
from .wire import Download, Question, Request

# How many versions a question names. A node that is further behind gains little by a difference.
_MOST_NAMED = 128


@dataclass(eq=False)
class Broadcast:
    """Each distinct download is encoded once.

    Attributes
    ----------
    terms
        None if no update is wanted.
    agreement
        For an uplink whose clients share a norm.
    norm
        The length to which a privacy wrapper has clients clip their updates.
    mean
        Where replies are summed as they arrive, if the strategy takes only their mean.
    is_summed
        Whether the updates travel through secure aggregation.
    seed, rounded_values
        As in a request.
    resume_key
        As in a download.
    """

    model: TrackedModel
    publication: Publication
    ledger: Ledger
    round_index: int
    terms: Terms | None
    agreement: NormAgreement | None
    norm: float | None
    mean: RunningMean | None
    is_summed: bool
    seed: int | None
    rounded_values: tuple[int, tuple[str, ...]] | None
    resume_key: bytes | None
    _downloads: dict[object, tuple[bytes, dict[str, int]]] = field(default_factory=dict, repr=False)

    def note_checkpoint(self, *, found: bool) -> None:
        """A first download from a checkpoint is free however fine, so it may be made finer."""
        self.model.note_checkpoint(found=found)
        if found and not self._downloads:
            self.publication = self.model.publish_again(self.publication)

    @property
    def is_worth_asking(self) -> bool:
        """Whether a node of which nothing is known may have more than nothing."""
        return bool(self.publication.origin or (self.resume_key and self.publication.number))

    def question(self) -> bytes:
        versions = self.publication.history.latest_digests(_MOST_NAMED) if self.resume_key else []
        return seal(Kind.QUESTION, Question(self.model.slot, self.resume_key, versions))

    def download(self, inventory: Inventory, request: Request) -> bytes:
        if (key := (inventory, request)) not in self._downloads:
            delta, costs = write_delta(self.publication, inventory)
            data = seal(Kind.DOWNLOAD, Download(self.model.slot, delta, request, self.resume_key))
            self._downloads[key] = data, costs
        data, costs = self._downloads[key]
        self.ledger.note_download(self.model.name, self.publication, costs)
        if self.publication.versions_since(inventory.digest) is None:
            self.ledger.spent[Spent.FIRST_DOWNLOADS] += len(data)
        return data

    def open_update(self, body: UploadBody, terms: Terms | None) -> Upload:
        """Without ``terms``, it is a record that is much like this model, but no update."""
        return Upload(body, self.publication.exact, self.publication.version, terms)

    def read_update(
        self, body: UploadBody, upload: Upload, node: int, weight: float | None
    ) -> dict[str, LazyTensor]:
        assert self.terms
        # Where no privacy wrapper is seen, a client may still have clipped for one.
        own_norm = self.terms.clipping[0] if self.terms.clipping and body.is_within_norm else None
        summand = self.mean.summand(weight) if self.mean else None
        found = checked_update(upload, self.publication, node, self.norm or own_norm, summand)
        self.ledger.note_upload(self.round_index, self.model.name, self.publication, upload)
        self.ledger.note_partition(node, body.partition)
        if self.agreement and body.needed_norm is not None:
            self.agreement.note_needed(body.needed_norm)
        return found
