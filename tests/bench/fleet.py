"""Measures boxes a second for the five-step task, and prints one table. See docs/performance.md."""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import programs
from measure import BenchError, deadline

STEPS = [
    "list",
    "read:README.md",
    "read:.env",
    "run:rm scratch.txt",
    "run:cat src/*.py | wc -l",
]
IN_FLIGHT = (1, 2, 4, 8, 16, 32)
WORKER_JOBS = 4


class Fleet:
    def __init__(self, bulkhead: Path, home: Path, count: int) -> None:
        self.command, self.home, self.count = [str(bulkhead), "fleet"], home, count
        self.environment = {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "TMPDIR": str(home),
        }
        (home / "tasks.jsonl").write_text(f"{json.dumps({'steps': STEPS})}\n" * count)

    def row(self, pool: str, in_flight: int, flags: Sequence[str]) -> str:
        with deadline("bulkhead fleet run"):
            start = time.perf_counter()
            finished = subprocess.run(
                [*self.command, "run", "tasks.jsonl", *flags],
                cwd=self.home,
                env=self.environment,
                capture_output=True,
                text=True,
                check=False,
            )
            seconds = time.perf_counter() - start
        results = [json.loads(line) for line in finished.stdout.splitlines()]
        endings = [
            (it["denied"], [step["status"] for step in it["steps"]]) for it in results
        ]
        if endings != [(2, [0, 0, 1, 1, 0])] * self.count:
            raise BenchError(
                f"the fleet gave a wrong result:\n{finished.stderr}{finished.stdout[:2000]}"
            )
        box_ms = statistics.median(it["box_ms"] for it in results)
        return f"| {pool} | {in_flight} | {self.count / seconds:.1f} | {box_ms:,.0f} |"

    @contextmanager
    def running(self, command: Sequence[str], ready: str) -> Iterator[None]:
        with subprocess.Popen(
            command,
            cwd=self.home,
            env=self.environment,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                with deadline(command[0]):
                    if not any(ready in line for line in process.stderr or ()):
                        raise BenchError(f"{command[0]} did not start")
                yield
            finally:
                process.terminate()
                process.communicate()

    def rows(self) -> Iterator[str]:
        for jobs in IN_FLIGHT:
            yield self.row("Local", jobs, ["--jobs", str(jobs)])
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        server = [
            programs.from_system("nats-server", "nats-server"),
            "-js",
            "-sd",
            "nats",
            "-a",
            "127.0.0.1",
            "-p",
            port,
        ]
        nats = ["--nats", f"127.0.0.1:{port}"]
        with ExitStack() as stack:
            stack.enter_context(self.running(server, "Server is ready"))
            for workers in (1, 2, 3):
                stack.enter_context(
                    self.running(
                        [*self.command, "worker", "--jobs", str(WORKER_JOBS), *nats],
                        "from the queue",
                    )
                )
                yield self.row(f"NATS, workers: {workers}", workers * WORKER_JOBS, nats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder of the binaries",
    )
    parser.add_argument("--tasks", type=int, default=200, help="for each row")
    arguments = parser.parse_args()
    print("| Pool | In flight | Boxes a second | Median `box_ms` |\n|---|---|---|---|")
    try:
        with tempfile.TemporaryDirectory(prefix="bulkhead-bench-") as home:
            for row in Fleet(
                arguments.bin.resolve() / "bulkhead", Path(home), arguments.tasks
            ).rows():
                print(row, flush=True)
    except BenchError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
