"""One running box, held open by a shell that waits for its input to end."""

import os
import selectors
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

_START_SECONDS = 120
_STOP_SECONDS = 15


class BoxError(RuntimeError):
    """The box did not start, or is no longer running."""


class Box:
    """Starts or joins a box, and builds the command lines that run in it."""

    def __init__(self, config: Path | None, is_template: bool, program: str) -> None:
        self._config = config
        self._is_template = is_template
        self._program = program
        self.folder = Path.cwd()
        self.environment = dict(os.environ)
        self._arguments: list[str] = []
        self._holder: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def start(self) -> str:
        """Starts the shell that holds the box open, and returns the workspace."""
        if self._holder is not None:
            raise BoxError("the sandbox has been started already")
        # The wheel puts the programs beside this Python, whose folder may not be on PATH.
        folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
        program = shutil.which(self._program, path=os.pathsep.join(folders))
        if program is None:
            raise BoxError(
                f"{self._program} is not on PATH; install Bulkhead, or pass program="
            )
        with ExitStack() as cleanup:
            config = (
                self._copy(self._config, program, cleanup)
                if self._config and self._is_template
                else self._config
            )
            self._arguments = [
                os.path.abspath(program),
                "shell",
                *(["--config", str(config)] if config else []),
            ]
            errors = cleanup.enter_context(tempfile.TemporaryFile())
            # The box ends with this pipe, and so with this process, however that ends.
            holder = subprocess.Popen(
                [*self._arguments, "-c", "pwd; read -r _; true"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=self.folder,
                env=self.environment,
                start_new_session=True,
            )
            cleanup.callback(_stop, holder)
            workspace = _first_line(holder.stdout) if holder.stdout else b""
            if not workspace:
                holder.wait()
                errors.seek(0)
                raise BoxError(errors.read().decode(errors="replace").strip())
            self._holder = holder
            self._cleanup = cleanup.pop_all()
            return os.fsdecode(workspace.removesuffix(b"\n"))

    @property
    def is_running(self) -> bool:
        return self._holder is not None and self._holder.poll() is None

    def command(self, script: str) -> list[str]:
        """Returns the command line that runs `script` in the box. It raises if the box
        is not running, since that line would then quietly start another run.
        """
        if self._holder is None:
            raise BoxError("the sandbox has not been started; use it in a `with` block")
        if self._holder.poll() is not None:
            raise BoxError(
                f"the box has stopped, with the status {self._holder.returncode}"
            )
        return [*self._arguments, "-c", script]

    def close(self) -> None:
        self._holder = None
        self._cleanup.close()

    def _copy(self, config: Path, program: str, cleanup: ExitStack) -> Path:
        """Copies the template's folder, and returns the copy's config. The copy is the
        box's home, so a policy can name its project as `~/project`.
        """
        self.folder = Path(
            cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="bulkhead-sandbox-")
            )
        ).resolve()

        def box_directories(folder: str, names: list[str]) -> list[str]:
            return [
                name for name in names if Path(folder, name, "private/history").is_dir()
            ]

        try:
            shutil.copytree(
                config.parent,
                self.folder,
                symlinks=True,
                ignore=box_directories,
                dirs_exist_ok=True,
            )
        except OSError as error:
            raise BoxError(
                f"cannot copy the template {config.parent}: {error}"
            ) from error
        self.folder.chmod(0o700)
        self.environment["HOME"] = str(self.folder)
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
            self.environment.pop(name, None)
        copy = self.folder / config.name
        checked = subprocess.run(
            [program, "fleet", "check-copy", copy],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=self.environment,
            check=False,
        )
        if checked.returncode:
            raise BoxError(checked.stderr.decode(errors="replace").strip())
        return copy


def _first_line(stream: IO[bytes]) -> bytes:
    with selectors.DefaultSelector() as selector:
        selector.register(stream, selectors.EVENT_READ)
        if not selector.select(_START_SECONDS):
            raise BoxError(f"the box did not start within {_START_SECONDS} s")
    return stream.readline()


def _stop(holder: subprocess.Popen[bytes]) -> None:
    try:
        holder.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        holder.kill()
        holder.wait()
