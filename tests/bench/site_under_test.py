"""A temporary home with a box, its project, and a twin of the project for native runs."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from measure import BenchError, Sample, deadline, timed

HERE = Path(__file__).resolve().parent


class Worker:
    """A running `worker.sh`. It times commands itself, so asking it costs nothing."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def run(self, command: str) -> Sample:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        with deadline(command):
            try:
                os.write(requests.fileno(), f"{command}\n".encode())
                microseconds, status, length = map(int, replies.readline().split())
            except (BrokenPipeError, ValueError) as error:
                raise BenchError(
                    f"the worker ended before it had run `{command}`"
                ) from error
            output = replies.read(length).decode(errors="replace")
        return Sample(microseconds / 1e6, status, output)

    def peak_mebibytes(self, service: str) -> float:
        """The most memory that a service of this worker's box has had resident (`VmHWM`)."""
        statuses = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                lines = (folder / "status").read_text().splitlines()
                statuses[int(folder.name)] = dict(line.split(":", 1) for line in lines)
        family = [self.process.pid]
        for pid in family:
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[0] == service:
                return int(statuses[pid]["VmHWM"].split()[0]) / 1024
            family += [
                child for child, its in statuses.items() if int(its["PPid"]) == pid
            ]
        raise BenchError(f"the box has no {service}")


class Site:
    def __init__(self, bulkhead: Path, home: Path, mebibytes: int) -> None:
        self.bulkhead = bulkhead
        self.home = home
        self.mebibytes = mebibytes
        self.project = home / "project"
        self.box_folder = home / "state"
        self.native_project = home / "native"
        self.environment = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
        for folder in (self.project, self.native_project):
            folder.mkdir()
        for name in ("policy.dw", "worker.sh"):
            shutil.copy(HERE / name, home)

    def configure(self, agent: Sequence[str], more: str = "") -> None:
        (self.home / "box.toml").write_text(
            'name = "bench"\nbox_dir = "state"\npolicy = "policy.dw"\n'
            f'[agent]\nworkspace = "project"\ncommand = {json.dumps(agent)}\n{more}'
        )

    def verb(self, verb: str, *arguments: str) -> list[str]:
        return [
            str(self.bulkhead),
            verb,
            "--config",
            str(self.home / "box.toml"),
            *arguments,
        ]

    def run(self, command: Sequence[str], folder: Path | None = None) -> Sample:
        return timed(command, folder or self.home, self.environment)

    def must_run(self, command: Sequence[str], folder: Path | None = None) -> str:
        sample = self.run(command, folder)
        if sample.status != 0:
            raise BenchError(
                f"{command} exited with {sample.status}:\n{sample.output[-2000:]}"
            )
        return sample.output

    @contextmanager
    def workers(self, more: str = "") -> Iterator[tuple[Worker, Worker]]:
        """One worker as the agent of a running box, and one outside. `more` ends the config."""
        self.configure(["./worker.sh"], more)
        with (
            self._worker(self.verb("run"), self.home) as boxed,
            self._worker([str(self.home / "worker.sh")], self.native_project) as native,
        ):
            yield boxed, native

    def files_read(self) -> set[str]:
        """The files whose reading the box's log shows as permitted."""
        decisions = map(
            json.loads, self.must_run(self.verb("log", "--json")).splitlines()
        )
        return {
            decision["resource"]
            for decision in decisions
            if decision["verdict"] == "permit"
            and decision.get("operation") == "read_content"
        }

    @contextmanager
    def _worker(self, command: Sequence[str], folder: Path) -> Iterator[Worker]:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, cwd=folder, env=self.environment, stdin=pipe, stdout=pipe
        ) as process:
            try:
                yield Worker(process)
            finally:
                # The end of its input ends the worker, and with it the box.
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=10)
                process.kill()
