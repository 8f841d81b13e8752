"""One large HTTPS transfer by curl, through the gateway and straight to the server."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from measure import BenchError, Pair, Timing, deadline, require
from site_under_test import HERE, Site

HOST = "bench.test"
RULE = f"""
@id("server")
permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
when {{ context.input.host == "{HOST}" }};
"""


@dataclass(frozen=True)
class Transfer:
    """`options` make curl print how many bytes were carried. `../files/big` is the large file."""

    version: str
    options: str
    path: str

    @contextmanager
    def set_up(self, site: Site) -> Iterator[Pair]:
        write_files(site)
        curl = (
            f"curl -fsS --http{self.version} {self.options} https://{HOST}{self.path}"
        )
        start_server = http2_server if self.version == "2" else http1_server
        with start_server(site) as port:
            direct = f"{curl} --cacert ../root.pem --connect-to ::127.0.0.1:{port}"
            with site.workers(tables(port)) as (boxed, native):

                def remark(ours: Timing, theirs: Timing) -> str:
                    rates = [site.mebibytes / side.median for side in (ours, theirs)]
                    peak = boxed.peak_mebibytes("bulkhead-egress")
                    return (
                        f"{site.mebibytes:,} MiB at {rates[0]:,.0f} MiB/s, beside "
                        f"{rates[1]:,.0f}. The gateway's peak RSS is {peak:.1f} MiB."
                    )

                yield Pair(
                    lambda: boxed.run(curl),
                    lambda: native.run(direct),
                    expected=[str(site.mebibytes << 20)],
                    warm_up_runs=0,
                    remark=remark,
                )


def tables(port: int) -> str:
    """The file is granted directly, so that the governed view is no part of the figure."""
    return (
        'filesystem.read = ["files"]\n'
        f'[network]\nhosts."{HOST}" = "127.0.0.1:{port}"\nca_files = ["root.pem"]\n'
    )


def write_files(site: Site) -> None:
    """The certificates, the rule and what is served. The large file is sparse."""
    make = [require("openssl", "openssl"), "req", "-x509", "-nodes", "-newkey", "rsa"]
    site.must_run([*make, "-subj", "/CN=Root", *pem_files("root", "signer")])
    leaf = [*make, "-subj", f"/CN={HOST}", *pem_files("cert", "key")]
    leaf += ["-CA", "root.pem", "-CAkey", "signer.pem"]
    for extension in (f"subjectAltName=DNS:{HOST}", "basicConstraints=CA:false"):
        leaf += ["-addext", extension]
    site.must_run(leaf)
    with (site.home / "policy.dw").open("a") as policy:
        policy.write(RULE)
    files = site.home / "files"
    files.mkdir()
    (files / "empty").touch()
    with (files / "big").open("wb") as big:
        big.truncate(site.mebibytes << 20)


def pem_files(certificate: str, key: str) -> list[str]:
    return ["-out", f"{certificate}.pem", "-keyout", f"{key}.pem"]


@contextmanager
def running(site: Site, command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, cwd=site.home, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def http1_server(site: Site) -> Iterator[int]:
    script = HERE.parent / "fixtures/servers/web.py"
    with running(site, [sys.executable, "-B", str(script)]) as process:
        assert process.stdout is not None
        ports = process.stdout.readline().split()
        if not ports:
            raise BenchError(f"{script} did not start")
        yield int(ports[0])


@contextmanager
def http2_server(site: Site) -> Iterator[int]:
    nghttpd = require("/usr/sbin/nghttpd", "nghttp2-server")
    # A socket that is bound and does not listen keeps the port for the server.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address, port = reservation.getsockname()
        windows = ["--window-bits=24", "--connection-window-bits=24"]
        command = [nghttpd, *windows, "-a", address, str(port), "key.pem", "cert.pem"]
        with running(site, command) as process:
            with deadline(nghttpd):
                while not listens(port):
                    if process.poll() is not None:
                        raise BenchError("nghttpd did not start")
                    time.sleep(0.01)
            yield port


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
