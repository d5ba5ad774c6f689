"""One published model on its way to the clients of one batch, and their answers to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedcomp._compressors.base import RAW, Compressor
from fedcomp._rate.statistics import DownloadStats
from fedcomp._wire.versions import FIRST_VERSION

from .agreement import NormAgreement
from .downlink.message import ClientInventory, UploadRequest, write_download
from .downlink.publication import Publication
from .journal import Journal, Spent
from .lineage import Lineage
from .messages import LazyTensor
from .uplink.guide import UplinkGuide
from .uplink.mean import RunningMean
from .uplink.reader import Upload
from .uplink.reply import checked_tensors


@dataclass(frozen=True, eq=False)
class UplinkTerms:
    """How the clients of a broadcast should upload.

    Attributes
    ----------
    first_format_uplink
        Takes the place of ``uplink`` for a client that cannot read the guide.
    agreement
        For an uplink whose clients share a norm.
    norm_bound
        The length to which a decoded update is scaled back.
    is_private
        Clients see the steps and the guide, so under privacy nothing is learnt from uploads.
    """

    uplink: Compressor
    first_format_uplink: Compressor
    guide: UplinkGuide
    agreement: NormAgreement | None
    norm_bound: float | None
    is_private: bool


@dataclass(frozen=True, eq=False)
class Broadcast:
    """Each distinct download is encoded once. ``terms`` is None if no update is wanted.

    ``exact_values`` is then as in an uplink's guide.
    """

    lineage: Lineage
    publication: Publication
    journal: Journal
    round_index: int
    terms: UplinkTerms | None
    is_measured: bool
    mean: RunningMean
    exact_values: Sequence[str] | None
    _downloads: dict[object, tuple[bytes, dict[str, int]]] = field(default_factory=dict, repr=False)

    def download(
        self, inventory: ClientInventory, request: UploadRequest, format_version: int, slot: int
    ) -> bytes:
        if (key := (inventory, request, format_version, slot)) not in self._downloads:
            guide = self.terms.guide if self.terms else UplinkGuide(exact_values=self.exact_values)
            notes = guide.write(list(self.publication.version))
            if (
                self.terms
                and format_version == FIRST_VERSION
                and request.uplink != str(self.terms.uplink)
            ):
                notes["uplink"] = str(self.terms.uplink)
            notes |= {"slot": slot} if slot else {}
            self._downloads[key] = write_download(self.publication, *key[:3], notes)
        data, costs = self._downloads[key]
        self.journal.note_costs(self.lineage.name, "bytes_down", costs)
        values = max(sum(x.size for x in self.publication.exact.values()), 1)
        behind = self.publication.versions_since(inventory.digest)
        self.lineage.note_download(DownloadStats(8 * len(data) / values, behind))
        if behind is None:
            self.journal.spent[Spent.FIRST_DOWNLOADS] += len(data)
            self.journal.spent[Spent.ON_A_RANDOM_START] += len(data) * bool(self.lineage.drawn)
        return data

    def read_upload(
        self, data: bytes, node: int, format_version: int, asked: Compressor, weight: float | None
    ) -> tuple[dict[str, LazyTensor], int]:
        """Return an upload's tensors, and the newest format that its client reads.

        The download was in ``format_version``, and its body ``asked`` for that uplink.
        """
        terms, sent, lineage = self.terms, self.publication, self.lineage
        assert terms
        base = sent.view(format_version).version
        fold = terms.guide.fold
        upload = Upload(
            data, sent.exact, base, lambda v: asked if v == FIRST_VERSION else terms.uplink, fold
        )
        self.journal.note_costs(lineage.name, "bytes_up", upload.costs)
        sampler = lineage.sampler if self.is_measured and not terms.is_private else None
        summand = self.mean.summand(weight)
        found = checked_tensors(upload, sent, node, sampler, terms.norm_bound, summand)
        if fold:
            fold.note_reply(upload.weak_lines())
        lineage.note_upload(self.round_index, sent)
        if not terms.is_private:
            lineage.publisher.replied.note(
                {n: t for n, t in upload.layout.items() if n in sent.exact}, node, sent.number
            )
        if upload.norm is not None:
            lineage.norms.note(self.round_index, upload.norm)
        return found, upload.reads

    def read_echo(self, data: bytes, node: int, format_version: int) -> dict[str, LazyTensor]:
        """Read a record that is much like this model, where no update was asked for."""
        sent = self.publication
        upload = Upload(data, sent.exact, sent.view(format_version).version, lambda _: RAW)
        return checked_tensors(upload, sent, node, None, None, None)
