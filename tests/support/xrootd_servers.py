"""Real xrootd servers for tests, alone or behind a redirector."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest


class Storage(NamedTuple):
    url: str  # ends with a slash
    directories: list[Path]  # the exported directory of each data server
    processes: list[subprocess.Popen]  # the xrootd process of each data server


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_log(log_file, text):
    deadline = time.monotonic() + 30
    while text not in log_file.read_text():
        assert time.monotonic() < deadline, log_file.read_text()
        time.sleep(0.02)


def start_daemon(stack, program, daemon_directory, settings, port):
    """Start `program`, which `stack` kills. It accepts clients on loopback only."""
    executable = shutil.which(program, path=os.environ.get("FLOWMORPH_ROOT_BIN"))
    if executable is None:
        pytest.skip(f"{program} is not installed")
    (daemon_directory / "data").mkdir(parents=True, exist_ok=True)
    common = [
        "all.export /",
        f"oss.localroot {daemon_directory}/data",
        f"all.adminpath {daemon_directory}",
        f"all.pidpath {daemon_directory}",
    ]
    config = daemon_directory / f"{program}.cfg"
    config.write_text("\n".join([*common, "xrd.allow host localhost", *settings, ""]))
    command = [executable, "-I", "v4", "-c", config, "-p", str(port), "-n", daemon_directory.name]
    if os.getuid() == 0:  # the daemons refuse to run as root
        command += ["-R", "nobody"]
        for directory in (daemon_directory.parent, daemon_directory, daemon_directory / "data"):
            shutil.chown(directory, "nobody")
    log = stack.enter_context((daemon_directory / f"{program}.log").open("w"))
    environment = os.environ | {"XRDNET_IDENTITY": "localhost"}
    process = stack.enter_context(subprocess.Popen(command, cwd=daemon_directory, stderr=log, env=environment))
    stack.callback(process.kill)
    return process


@contextmanager
def run_server():
    """Run one data server."""
    pytest.importorskip("fsspec_xrootd")
    with ExitStack() as stack:
        daemon_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "server")
        port = find_free_port()
        process = start_daemon(stack, "xrootd", daemon_directory, [], port)
        wait_for_log(daemon_directory / "xrootd.log", f"{port} initialization completed")
        yield Storage(f"root://127.0.0.1:{port}/", [daemon_directory / "data"], [process])


@contextmanager
def run_redirector():
    """Run a redirector and two data servers that share no file system."""
    pytest.importorskip("fsspec_xrootd")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        manager_port, port = find_free_port(), find_free_port()
        settings = [
            f"all.manager localhost:{manager_port}",
            "cms.delay startup 1 service 1 servers 1 lookup 1 qdl 1 suspend 1",
            "cms.conwait 1",
            "cms.space min 1m 2m",
        ]
        start_daemon(stack, "cmsd", root / "manager", [*settings, "all.role manager"], manager_port)
        wait_for_log(root / "manager/cmsd.log", "initialization completed")
        start_daemon(stack, "xrootd", root / "manager", [*settings, "all.role manager"], port)
        server_directories, processes = [root / "first", root / "second"], []
        for daemon_directory in server_directories:
            start_daemon(stack, "cmsd", daemon_directory, [*settings, "all.role server"], find_free_port())
            wait_for_log(daemon_directory / "cmsd.log", "initialization completed")
            processes.append(
                start_daemon(stack, "xrootd", daemon_directory, [*settings, "all.role server"], find_free_port())
            )
        wait_for_log(root / "manager/xrootd.log", f"{port} initialization completed")
        for daemon_directory in server_directories:
            wait_for_log(daemon_directory / "cmsd.log", "Logged into")
        wait_for_log(root / "manager/cmsd.log", "service enabled")
        yield Storage(
            f"root://127.0.0.1:{port}/",
            [daemon_directory / "data" for daemon_directory in server_directories],
            processes,
        )
