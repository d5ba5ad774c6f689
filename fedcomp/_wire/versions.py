"""The versions of the wire format, and the one to write for a peer."""

FIRST_VERSION = 1
# The newest that this release reads and writes. It reads every earlier one too.
VERSION = 2


def version_for(peer_reads: int) -> int:
    """Return the newest format that both sides know."""
    return min(peer_reads, VERSION)
