"""One published model on its way to the clients of one batch, and their answers to it."""

from dataclasses import dataclass, field

from fedcomp._compressors.base import Compressor
from fedcomp._rate.statistics import DownloadStats

from .agreement import NormAgreement
from .channel import Channel
from .downlink.message import ClientInventory, UploadRequest, write_download
from .downlink.publisher import Publication
from .journal import Journal
from .messages import LazyTensor
from .uplink.message import Upload
from .uplink.reply import checked_tensors


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The terms that those clients share. Each distinct download is encoded once.

    Attributes
    ----------
    uplink
        None if no upload is wanted.
    agreement
        For an uplink whose clients share a norm.
    norm_bound
        The length to which a decoded update is scaled back.
    is_private
        Clients see the steps, so under privacy those must not follow the updates.
    """

    channel: Channel
    publication: Publication
    journal: Journal
    round_index: int
    uplink: Compressor | None
    agreement: NormAgreement | None
    norm_bound: float | None
    is_private: bool
    _downloads: dict[object, tuple[bytes, dict[str, int]]] = field(default_factory=dict, repr=False)

    def download(self, inventory: ClientInventory, request: UploadRequest, reads: int) -> bytes:
        """Return the payload for a client that has this, and reads formats up to ``reads``."""
        if (key := (inventory, request, reads)) not in self._downloads:
            self._downloads[key] = write_download(self.publication, *key)
        data, costs = self._downloads[key]
        self.journal.note_costs(self.channel.name, "bytes_down", costs)
        values = max(sum(x.size for x in self.publication.exact.values()), 1)
        behind = self.publication.versions_since(inventory.digest)
        self.channel.note_download(DownloadStats(8 * len(data) / values, behind))
        return data

    def read_upload(self, data: bytes, node: int) -> tuple[dict[str, LazyTensor], int]:
        """Return an upload's tensors, and the newest format that its client reads."""
        assert self.uplink
        sent, channel = self.publication, self.channel
        upload = Upload(data, sent.exact, sent.version, self.uplink)
        self.journal.note_costs(channel.name, "bytes_up", upload.costs)
        sampler = None if self.is_private else channel.sampler
        found = checked_tensors(upload, sent, node, sampler, self.norm_bound)
        channel.publisher.note_integers({n: s for n, s in upload.layout.items() if n in sent.exact})
        if upload.norm is not None:
            channel.norms.note(self.round_index, upload.norm)
        return found, upload.reads
