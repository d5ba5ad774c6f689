"""The global random generators that apps and Flower draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Seed Python's, NumPy's and any torch's from a key, and put them back afterwards."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())  # noqa: NPY002
    has_gpu = torch and torch.cuda.is_initialized()
    with torch.random.fork_rng(None if has_gpu else []) if torch else contextlib.nullcontext():
        random.seed(repr(key))
        np.random.seed(random.getrandbits(32))  # noqa: NPY002
        if torch:
            torch.manual_seed(random.getrandbits(63))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
