"""A temporary home with a box, its project, and a twin of the project for native runs."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from measure import BenchError, Sample, deadline, timed

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Sizes:
    mebibytes: int
    files: int
    opens: int


class Worker:
    """A running `worker.sh`. It times commands itself, so asking it costs nothing."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def run(self, command: str, copies: int = 1) -> Sample:
        """Starts the copies together, and times them until the last has ended."""
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        with deadline(command):
            try:
                os.write(requests.fileno(), f"{copies} {command}\n".encode())
                microseconds, status, length = map(int, replies.readline().split())
            except (BrokenPipeError, ValueError) as error:
                raise BenchError(
                    f"the worker ended before it had run `{command}`"
                ) from error
            output = replies.read(length).decode(errors="replace")
        return Sample(microseconds / 1e6, status, output)

    def check_refusal(self, project: Path, name: str, rule: str) -> None:
        """Makes a file, and checks that this rule keeps the box from reading it."""
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("KEY=secret\n")
        refusal = self.run(f"cat {name}").output
        if f"[policy: {rule}]" not in refusal or "KEY=secret" in refusal:
            raise BenchError(
                f"the measured box does not enforce its policy:\n{refusal}"
            )


class TestBox:
    """The files of one row's box, and ways to run commands in it and outside it."""

    def __init__(self, bulkhead: Path, home: Path, sizes: Sizes) -> None:
        self.bulkhead = bulkhead
        self.home = home
        self.sizes = sizes
        self.project = home / "project"
        self.box_folder = home / "state"
        self.native_project = home / "native"
        self.environment = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
        # Such a box has no config, and so the default policy.
        self.is_default = False
        for folder in (self.project, self.native_project):
            folder.mkdir(parents=True)
        for name in ("policy.dw", "worker.sh"):
            shutil.copy(HERE / name, home)

    def another(self, name: str) -> "TestBox":
        """Makes a second box in a subfolder, for a row that compares two boxes."""
        return TestBox(self.bulkhead, self.home / name, self.sizes)

    def add_to_path(self, folder: Path) -> None:
        """The default box has the folders on the user's PATH."""
        self.environment["PATH"] = f"{folder}:{self.environment['PATH']}"

    def add_rules(self, rules: str) -> None:
        with (self.home / "policy.dw").open("a") as policy:
            policy.write(rules)

    def configure(self, agent: Sequence[str], more: str = "") -> None:
        (self.home / "box.toml").write_text(
            'name = "bench"\nbox_dir = "state"\npolicy = "policy.dw"\n'
            f'[agent]\nworkspace = "project"\ncommand = {json.dumps(agent)}\n{more}'
        )

    def verb(self, verb: str, *arguments: str) -> list[str]:
        """Returns the command line of `bulkhead VERB` with this box's config."""
        config = [] if self.is_default else ["--config", str(self.home / "box.toml")]
        return [str(self.bulkhead), verb, *config, *arguments]

    def run(self, command: Sequence[str], folder: Path | None = None) -> Sample:
        return timed(command, folder or self.home, self.environment)

    def must_run(self, command: Sequence[str], folder: Path | None = None) -> str:
        sample = self.run(command, folder)
        if sample.status != 0:
            raise BenchError(
                f"{command} exited with {sample.status}:\n{sample.output[-2000:]}"
            )
        return sample.output

    def services(self) -> dict[str, int]:
        """The process of each service that the running box has started."""
        services = json.loads(self.must_run(self.verb("status", "--json")))["services"]
        return {it["name"]: it["pid"] for it in services if it.get("pid")}

    @contextmanager
    def box(self, more: str = "") -> Iterator[Worker]:
        """Runs a box whose agent is a worker, and checks afterwards that it enforced
        its policy. `more` is added to the config.
        """
        if self.is_default:
            command, rule = self.verb("run", str(self.home / "worker.sh")), "secrets"
        else:
            self.configure(["./worker.sh"], more)
            command, rule = self.verb("run"), "no_env"
        with self.piped_process(command, self.project) as process:
            boxed = Worker(process)
            yield boxed
            boxed.check_refusal(self.project, "late/.env", rule)

    @contextmanager
    def workers(self, more: str = "") -> Iterator[tuple[Worker, Worker]]:
        """One worker in a box, and one outside, in the twin of the project."""
        shutil.copytree(self.project, self.native_project, dirs_exist_ok=True)
        outside = [str(self.home / "worker.sh")]
        with (
            self.box(more) as boxed,
            self.piped_process(outside, self.native_project) as native,
        ):
            yield boxed, Worker(native)

    @contextmanager
    def piped_process(
        self, command: Sequence[str], folder: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Runs a program that ends when its input does, and adds its errors to a
        failure.
        """
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                command,
                cwd=folder,
                env=self.environment,
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
            ) as process,
        ):
            try:
                yield process
            except BenchError as error:
                errors.seek(0)
                said = errors.read().decode(errors="replace")[-2000:]
                raise BenchError(f"{error}\n{said}".rstrip()) from error
            finally:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=10)
                process.kill()
