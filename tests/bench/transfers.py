"""One large HTTPS transfer by curl, through the gateway and straight to the server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import programs
from measure import Pair, Spread
from processes import peak_mebibytes
from servers import (
    HOST,
    admit_host,
    network_table,
    program_server,
    script_server,
    straight_to,
)
from site_under_test import HERE, Site

# The file is granted directly, so that the governed view is no part of the figure.
GRANT = 'filesystem.read = ["files"]\n'


@dataclass(frozen=True)
class Transfer:
    """`options` make curl print how many bytes were carried. `../files/big` is the large file."""

    version: str
    options: str
    path: str

    @contextmanager
    def set_up(self, site: Site) -> Iterator[Pair]:
        mebibytes = site.sizes.mebibytes
        admit_host(site)
        write_files(site)
        curl = (
            f"curl -fsS --http{self.version} {self.options} https://{HOST}{self.path}"
        )
        start_server = http2_server if self.version == "2" else http1_server
        with start_server(site) as port:
            direct = f"{curl} {straight_to(port)}"
            with site.workers(GRANT + network_table(port)) as (boxed, native):

                def remark(ours: Spread, theirs: Spread) -> str:
                    rates = [mebibytes / side.median for side in (ours, theirs)]
                    peak = peak_mebibytes(site.services()["egress"])
                    return (
                        f"{mebibytes:,} MiB at {rates[0]:,.0f} MiB/s, beside "
                        f"{rates[1]:,.0f}. The gateway's peak RSS is {peak:.1f} MiB."
                    )

                yield Pair(
                    lambda: boxed.run(curl),
                    lambda: native.run(direct),
                    expected=[str(mebibytes << 20)],
                    warm_up_runs=0,
                    remark=remark,
                )


def write_files(site: Site) -> None:
    """What is served. The large file is sparse."""
    files = site.home / "files"
    files.mkdir()
    (files / "empty").touch()
    with (files / "big").open("wb") as big:
        big.truncate(site.sizes.mebibytes << 20)


def http1_server(site: Site) -> AbstractContextManager[int]:
    return script_server(site, HERE.parent / "fixtures/servers/web.py")


def http2_server(site: Site) -> AbstractContextManager[int]:
    windows = ["--window-bits=24", "--connection-window-bits=24"]
    nghttpd = [programs.nghttpd(), *windows, "-a", "127.0.0.1"]
    return program_server(
        site, lambda port: [*nghttpd, str(port), "key.pem", "cert.pem"]
    )
