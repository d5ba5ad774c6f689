"""fedcomp's lines go to Flower's logger, so that they appear among Flower's own."""

import logging

from fedcomp._formatting import printable

_LOGGER = logging.getLogger("flwr")


def info(text: str) -> None:
    _LOGGER.info("fedcomp: %s", printable(text))


def warn(text: str) -> None:
    """The text may quote a client, so it is kept to one harmless line."""
    _LOGGER.warning("fedcomp: %s", printable(text))
