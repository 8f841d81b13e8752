"""The rows that install, load, search and remove real packages, in the default box."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import programs
from measure import BenchError, Pair, Sample
from test_box import TestBox, Worker
from trees import PAUSE_SECONDS

PROJECT_FILES = (
    "package.json",
    "package-lock.json",
    "pnpm-lock.yaml",
    "requirements.txt",
)
# A cache is known by its registry's address, even offline.
REGISTRY = '--registry "$(<~/npm-registry)"'
NPM_CI = (
    f"npm ci --offline --cache ~/cache/npm {REGISTRY} "
    "--ignore-scripts --no-audit --no-fund --silent"
)
REMOVAL = "rm -rf node_modules"
LOADING = "node -e \"for (const it of ['eslint', 'date-fns', 'express']) require(it)\""


def must_run(worker: Worker, command: str) -> str:
    sample = worker.run(command)
    if sample.status != 0:
        raise BenchError(f"`{command}` failed:\n{sample.output[-2000:]}")
    return sample.output


def furnish(worker: Worker) -> None:
    """Puts the caches and the tools in the worker's home, where a user has them too."""
    home = Path(must_run(worker, "printf %s ~"))
    shutil.copytree(programs.packages() / "cache", home / "cache", symlinks=True)
    shutil.copytree(programs.pnpm(), home / "pnpm")
    shutil.copy(programs.packages() / "npm-registry", home)
    shutil.copy(programs.uv(), home)


@dataclass(frozen=True)
class Job:
    """Only `command` is timed. `check` follows each run, and must succeed."""

    command: str
    once: str = "true"
    before_each: str = "true"
    check: str = "true"

    @contextmanager
    def set_up(self, test_box: TestBox) -> Iterator[Pair]:
        test_box.is_default = True
        test_box.add_to_path(programs.node_folder())
        for name in PROJECT_FILES:
            shutil.copy(programs.packages() / name, test_box.project)
        with test_box.workers() as (boxed, native):
            for worker in (boxed, native):
                furnish(worker)
                must_run(worker, self.once)
            # Each side must print what the native one does.
            expected = self.run(native).output.splitlines()
            yield Pair(
                lambda: self.run(boxed),
                lambda: self.run(native),
                expected,
                warm_up_runs=1,
            )

    def run(self, worker: Worker) -> Sample:
        must_run(worker, self.before_each)
        time.sleep(PAUSE_SECONDS)
        sample = worker.run(self.command)
        if sample.status != 0:
            return sample
        return replace(sample, output=sample.output + must_run(worker, self.check))


COUNT = "find node_modules -type f | wc -l"
NPM = Job(NPM_CI, before_each=REMOVAL, check=f"{LOADING} && {COUNT}")
LOAD = Job(LOADING, once=NPM_CI)
SEARCH = Job("grep -rl 'Permission is hereby granted' node_modules", once=NPM_CI)
REMOVE = Job(REMOVAL, before_each=NPM_CI, check="test ! -e node_modules")
# A box's home is another mount than its project, so a package manager copies.
PNPM = Job(
    "node ~/pnpm/bin/pnpm.cjs install --offline --frozen-lockfile --ignore-scripts "
    f"--silent --store-dir ~/cache/pnpm --package-import-method copy {REGISTRY}",
    before_each=REMOVAL,
    check=f"{LOADING} && {COUNT}",
)
UV = Job(
    "~/uv pip install --quiet --offline --no-index --find-links ~/cache/wheels "
    "--link-mode copy --requirement requirements.txt",
    before_each="rm -rf .venv && ~/uv venv --quiet --python /usr/bin/python3",
    check=".venv/bin/python -Bc 'import django, mpmath' && find .venv -type f | wc -l",
)
