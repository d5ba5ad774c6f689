"""The server's side of one record, from round to round."""

from collections.abc import Sequence

from fedcomp._rate.controller import RatePlan
from fedcomp._rate.statistics import DownloadStats, RoundStats
from fedcomp._rate.traffic import Traffic

from .agreement import NormHistory
from .config import Config
from .downlink.publisher import Publisher
from .uplink.sampler import UpdateSampler


class Channel:
    """Collects what the record's messages show, and has its rate controller plan from that."""

    def __init__(self, name: str, config: Config, planned_rounds: int | None) -> None:
        self.name, self._config = name, config
        self.publisher = Publisher(config.downlink_compressor)
        self.controller = config.controller(planned_rounds)
        self.sampler, self.norms = UpdateSampler(), NormHistory()
        self._downloads: list[DownloadStats] = []
        # Whether any node that was asked had a part of the first model. None until one answers.
        self._checkpoint_found: bool | None = None

    def note_download(self, download: DownloadStats) -> None:
        self._downloads.append(download)

    def note_checkpoint(self, *, found: bool) -> None:
        self._checkpoint_found = self._checkpoint_found or found

    def plan(self, cohort: int, finished: Sequence[Traffic]) -> RatePlan:
        """Return the rates for a batch of messages, of which ``cohort`` are for training."""
        downloads, self._downloads = self._downloads, []
        self.controller.observe(RoundStats(cohort, self.sampler.drain(), downloads, finished))
        if self._checkpoint_found is False:
            self.publisher.origin.clear()
        return self._config.override(self.controller.plan())
