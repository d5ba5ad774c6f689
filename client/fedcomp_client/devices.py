"""Remembers the GPU to which this thread's app last took a model, for its next download.

A new process has none. It applies its download on the host, which costs less than loading more
kernels, and leaves it to the app to choose a device and to start CUDA.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from fedcomp._downlink.device import Device

_local = threading.local()


def use(device: Any) -> Device:
    """Note that the app wants its model on a torch device."""
    if not ((found := _last()) and found.device == device):
        _local.last = os.getpid(), (found := Device(device))
    return found


@contextlib.contextmanager
def for_one_message() -> Iterator[Device | None]:
    """Give the device, if there is one. Nothing stays on it afterwards."""
    found = _last()
    try:
        yield found
    finally:
        if found:
            found.clear()


def _last() -> Device | None:
    process, found = getattr(_local, "last", (None, None))
    return found if process == os.getpid() else None  # CUDA does not survive a fork.
