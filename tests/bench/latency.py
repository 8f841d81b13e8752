"""What the gateway and mitmproxy each add to an HTTPS request on an open connection."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import programs
from measure import Pair, Sample, Side, Spread
from servers import (
    HOST,
    direct_options,
    network_table,
    permit_host,
    program_server,
    script_server,
)
from test_box import HERE, TestBox, Worker

REQUESTS = 500
# Request 0 opens the connection, and is not counted.
CURL = (
    "curl -fsS --http1.1 -w ' %{num_connects} %{time_total}\\n' "
    f"'https://{HOST}/[0-{REQUESTS}]'"
)
EXPECTED = [f"/{number} {int(number == 0)}" for number in range(REQUESTS + 1)]


def requests(worker: Worker, options: str = "") -> Side:
    """Returns a side whose amount is the mean time of a request, by curl's clock."""

    def run() -> Sample:
        sample = worker.run(f"{CURL} {options}")
        lines = [line.rpartition(" ") for line in sample.output.splitlines()]
        answers = [answer for answer, _, _ in lines]
        if answers != EXPECTED:
            return sample
        mean = statistics.fmean(float(seconds) for _, _, seconds in lines[1:])
        return Sample(mean, sample.status, "\n".join(answers))

    return run


def mitmproxy(port: int) -> list[str]:
    command = [
        programs.mitmdump(),
        "--quiet",
        "--listen-host",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    for setting in (
        "confdir=mitmproxy",
        "ssl_verify_upstream_trusted_ca=root.pem",
        "stream_large_bodies=1",
    ):
        command += ["--set", setting]
    return command


@contextmanager
def added_latency(test_box: TestBox) -> Iterator[Pair]:
    permit_host(test_box)
    with (
        script_server(test_box, HERE / "path_server.py") as port,
        program_server(test_box, mitmproxy) as proxy,
        test_box.workers(network_table(port)) as (boxed, native),
    ):
        direct = requests(native, direct_options(port))
        # Curl trusts only the proxy's authority, so a tunnel that it did not open would fail.
        proxied = direct_options(port, "../mitmproxy/mitmproxy-ca-cert.pem")
        proxied += f" --proxy http://127.0.0.1:{proxy}"

        def remark(_ours: Spread, _theirs: Spread) -> str:
            seconds = direct().checked("the baseline", EXPECTED)
            return f"a direct request takes {seconds * 1000:.2f} ms."

        yield Pair(
            requests(boxed),
            requests(native, proxied),
            EXPECTED,
            warm_up_runs=1,
            remark=remark,
            baseline=direct,
        )
