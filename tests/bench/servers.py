"""The servers that the network rows reach. Each listens on loopback, for the length of a row."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import programs
from measure import BenchError, deadline
from test_box import TestBox

HOST = "bench.test"
RULE = f"""
@id("server")
permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
when {{ context.input.host == "{HOST}" }};
"""


def permit_host(test_box: TestBox) -> None:
    """Writes the rule for `HOST`, its certificate, and `root.pem`, which vouches for that."""
    make = [programs.openssl(), "req", "-x509", "-nodes", "-newkey", "rsa"]
    test_box.must_run([*make, "-subj", "/CN=Root", *pem_files("root", "signer")])
    leaf = [*make, "-subj", f"/CN={HOST}", *pem_files("cert", "key")]
    leaf += ["-CA", "root.pem", "-CAkey", "signer.pem"]
    for extension in (f"subjectAltName=DNS:{HOST}", "basicConstraints=CA:false"):
        leaf += ["-addext", extension]
    test_box.must_run(leaf)
    test_box.add_rules(RULE)


def pem_files(certificate: str, key: str) -> list[str]:
    return ["-out", f"{certificate}.pem", "-keyout", f"{key}.pem"]


def network_table(port: int) -> str:
    return f'[network]\nhosts."{HOST}" = "127.0.0.1:{port}"\nca_files = ["root.pem"]\n'


def direct_options(port: int, authority: str = "../root.pem") -> str:
    """The options with which curl finds `HOST` outside a box."""
    return f"--cacert {authority} --connect-to ::127.0.0.1:{port}"


@contextmanager
def running(
    test_box: TestBox, command: Sequence[str]
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command, cwd=test_box.home, env=test_box.environment, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def script_server(test_box: TestBox, script: Path) -> Iterator[int]:
    """Runs a Python server that prints its port, and yields the port."""
    with running(test_box, [sys.executable, "-B", str(script)]) as process:
        assert process.stdout is not None
        with deadline(script.name):
            ports = process.stdout.readline().split()
        if not ports:
            raise BenchError(f"{script} did not start")
        yield int(ports[0])


@contextmanager
def program_server(
    test_box: TestBox, command_for: Callable[[int], Sequence[str]]
) -> Iterator[int]:
    """Runs a server that must be told its port, and yields the port."""
    # A socket that is bound and does not listen keeps the port for the server.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        command = command_for(port)
        with running(test_box, command) as process:
            with deadline(command[0]):
                while not listens(port):
                    if process.poll() is not None:
                        raise BenchError(f"{command[0]} did not start")
                    time.sleep(0.01)
            yield port


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
