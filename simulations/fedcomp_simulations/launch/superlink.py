"""A SuperLink of one's own: on 127.0.0.1, with telemetry and cloud lookups off."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedcomp_simulations.workloads.cache import cache_folder

_STARTUP_SECONDS = 90


def private_environment(home: Path) -> dict[str, str]:
    """Return variables that keep Flower and Ray on this machine, with their files in ``home``."""
    (home / "flwr").mkdir(exist_ok=True)
    # Ray asks the cloud's metadata service where it is running unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        **os.environ,
        "HOME": str(home),
        "USERPROFILE": str(home),  # The same, on Windows.
        "XDG_CACHE_HOME": str(cache_folder().parent),  # Compiled kernels and models outlive it.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "FLWR_HOME": str(home / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def running(
    command: Sequence[str], env: dict[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server in its own process group, and end that group afterwards."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        kill(process)
        process.wait()


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a server at once, with whatever it has started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def superlink(home: Path, env: dict[str, str], *options: str) -> Iterator[int]:
    """Start a SuperLink that ``flwr run`` knows as "private", and yield its port."""
    port, log = free_port(), home / "superlink.log"
    config = f'[superlink.private]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    (home / "flwr" / "config.toml").write_text(config)
    command = [
        *("flower-superlink", "--insecure", "--disable-runtime-dependency-installation"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--control-api-address", f"127.0.0.1:{free_port()}"),
        *("--fleet-api-address", f"127.0.0.1:{free_port()}"),
        *options,
    ]
    with running(command, env, log) as process:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not _is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the SuperLink did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield port


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
