"""One large HTTPS transfer by curl, through the gateway and straight to the server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import programs
from measure import Pair, Spread
from processes import peak_mebibytes
from servers import (
    HOST,
    direct_options,
    network_table,
    permit_host,
    program_server,
    script_server,
)
from test_box import HERE, TestBox

# The file is granted directly, so that the governed view is no part of the figure.
GRANT = 'filesystem.read = ["files"]\n'


@dataclass(frozen=True)
class Transfer:
    """`options` make curl print how many bytes were carried. `../files/big` is the large file."""

    version: str
    options: str
    path: str

    @contextmanager
    def set_up(self, test_box: TestBox) -> Iterator[Pair]:
        mebibytes = test_box.sizes.mebibytes
        permit_host(test_box)
        write_files(test_box)
        curl = (
            f"curl -fsS --http{self.version} {self.options} https://{HOST}{self.path}"
        )
        start_server = http2_server if self.version == "2" else http1_server
        with start_server(test_box) as port:
            direct = f"{curl} {direct_options(port)}"
            with test_box.workers(GRANT + network_table(port)) as (boxed, native):

                def remark(ours: Spread, theirs: Spread) -> str:
                    rates = [mebibytes / side.median for side in (ours, theirs)]
                    peak = peak_mebibytes(test_box.services()["egress"])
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


def write_files(test_box: TestBox) -> None:
    """Writes the files that are served. The large one is sparse."""
    files = test_box.home / "files"
    files.mkdir()
    (files / "empty").touch()
    with (files / "big").open("wb") as big:
        big.truncate(test_box.sizes.mebibytes << 20)


def http1_server(test_box: TestBox) -> AbstractContextManager[int]:
    return script_server(test_box, HERE.parent / "fixtures/servers/web.py")


def http2_server(test_box: TestBox) -> AbstractContextManager[int]:
    windows = ["--window-bits=24", "--connection-window-bits=24"]
    nghttpd = [programs.nghttpd(), *windows, "-a", "127.0.0.1"]
    return program_server(
        test_box, lambda port: [*nghttpd, str(port), "key.pem", "cert.pem"]
    )
