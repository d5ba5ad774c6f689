"""Runs an app on a real SuperLink and two SuperNodes, and counts the bytes between them.

python -m fedcomp_simulations.launch.deploy simulations/traffic-app [--preset plain] [--restart]

Everything is on 127.0.0.1, and is ended afterwards.
"""

import argparse
import contextlib
import json
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .superlink import free_port, kill, private_environment, running, superlink

_SECONDS_FOR_A_ROUND = 600


class Relay(socketserver.ThreadingTCPServer):
    """Forwards connections to a port. ``counts`` has the bytes each way."""

    daemon_threads = True

    def __init__(self, target: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.counts, self._target, self._lock = {"up": 0, "down": 0}, target, threading.Lock()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target)) as link,
        ):
            back = threading.Thread(target=self._pump, args=(link, request, "down"), daemon=True)
            back.start()
            self._pump(request, link, "up")
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                sink.sendall(data)
                with self._lock:
                    self.counts[direction] += len(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def rounds(
    app: Path, preset: str, megabytes: int, count: int, *, restart: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield the app's line for each round, and the relay's ``wire_up`` and ``wire_down``.

    With ``restart``, one SuperNode is killed during the second round and started again.
    """
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        env, result = private_environment(home), home / "rounds.jsonl"
        relay = stack.enter_context(Relay(stack.enter_context(superlink(home, env))))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)

        def start_node() -> subprocess.Popen[bytes]:
            command = [
                *("flower-supernode", "--insecure", "--host", "127.0.0.1"),
                *(
                    "--port",
                    str(free_port()),
                    "--superlink",
                    f"127.0.0.1:{relay.server_address[1]}",
                ),
            ]
            return stack.enter_context(running(command, env, home / "supernodes.log"))

        _, second = start_node(), start_node()
        config = f'preset="{preset}" megabytes={megabytes} rounds={count} result-file="{result}"'
        command = ["flwr", "run", str(app), "private", "--stream", "--run-config", config]
        run = stack.enter_context(running(command, env, home / "run.log"))
        result.touch()
        before = dict(relay.counts)
        for number in range(1, count + 1):
            deadline = time.monotonic() + _SECONDS_FOR_A_ROUND
            while len(lines := result.read_text().split("\n")) < number + 2:
                has_ended = run.poll() is not None and result.read_text().count("\n") <= number
                if has_ended or time.monotonic() > deadline:
                    logs = [path.read_text()[-5000:] for path in sorted(home.glob("*.log"))]
                    raise RuntimeError("\n".join([f"round {number} did not end", *logs]))
                time.sleep(0.02)
            now = dict(relay.counts)
            yield json.loads(lines[number]) | {f"wire_{way}": now[way] - before[way] for way in now}
            before = now
            if restart and number == 1:
                time.sleep(2)
                kill(second)
                start_node()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("app", type=Path)
    parser.add_argument("--preset", default="balanced", help="or plain, for no compression")
    parser.add_argument("--megabytes", type=int, default=47, help="default: ResNet-18's 47")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--restart", action="store_true", help="kill a SuperNode, and restart it")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are ended too.
    settings = options.app, options.preset, options.megabytes, options.rounds
    for line in rounds(*settings, restart=options.restart):
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
