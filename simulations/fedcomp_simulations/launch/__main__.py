"""Runs ``flwr run`` on a private simulation SuperLink, which is gone afterwards.

    python -m fedcomp_simulations.launch APP [OPTIONS OF flwr run]

On its own, ``flwr run`` leaves a SuperLink running, reports usage, and lets Ray query cloud
metadata addresses. Here every server is on 127.0.0.1 and all of that is switched off.
"""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .superlink import private_environment, superlink


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    app, *options = arguments
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are ended too.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        env = private_environment(Path(folder))
        with superlink(Path(folder), env, "--simulation"):
            return subprocess.call(["flwr", "run", app, "private", "--stream", *options], env=env)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
