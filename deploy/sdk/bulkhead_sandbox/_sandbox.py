"""The `Sandbox` of the Strands Agents SDK, on one running box."""

import asyncio
import codecs
import errno
import os
import shlex
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

from strands.sandbox import (
    LANGUAGE_PATTERN,
    ExecutionResult,
    FileInfo,
    Sandbox,
    StreamChunk,
)
from strands.sandbox.errors import (
    SandboxAbortError,
    SandboxPathNotFoundError,
    SandboxTimeoutError,
)
from strands.sandbox.posix_shell import build_shell_env_prefix
from strands.types.tools import AgentTool
from strands.vended_tools.file_editor import make_file_editor
from strands.vended_tools.shell import make_shell

from . import _job
from ._box import Box, BoxError

if TYPE_CHECKING:
    from typing_extensions import Self

# A command becomes one argument of a program, whose length Linux limits.
_MAX_COMMAND_BYTES = 120_000
_MAX_OUTPUT_CHARACTERS = 8 << 20
_MAX_FILE_BYTES = 256 << 20
_FILE_SECONDS = 300
_STREAMS: dict[int, Literal["stdout", "stderr"]] = {
    _job.STDOUT: "stdout",
    _job.STDERR: "stderr",
}
_CAUSES = (errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class BulkheadSandbox(Sandbox):
    """Runs an agent's commands and file edits in one box, under one policy and one history.

    Use it in a `with` or `async with` block. It joins the box if that is running, and otherwise starts it.

    Args:
        config: The box's `box.toml`. By default it is the box of the current folder.
        fresh: Use a temporary copy of the config's folder, with no history, and remove it at the end.
        program: The `bulkhead` to run.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        *,
        fresh: bool = False,
        program: str = "bulkhead",
    ) -> None:
        if fresh and config is None:
            raise ValueError("fresh=True needs the config to copy")
        self._box = Box(
            None if config is None else Path(config).absolute(), fresh, program
        )
        self._workspace = ""

    def start(self) -> None:
        """Returns once the box is ready, or raises `BoxError`."""
        self._workspace = self._box.start()

    def close(self) -> None:
        """Stops the box, unless it was running before."""
        self._box.close()

    @property
    def workspace(self) -> str:
        """The folder where commands start, and that paths are relative to."""
        return self._workspace

    @property
    def is_running(self) -> bool:
        return self._box.is_running

    def __enter__(self) -> "Self":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Self":
        starting = asyncio.ensure_future(asyncio.to_thread(self.start))
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # The thread goes on, and no `__aexit__` will follow.
            with suppress(BoxError):
                await starting
                await asyncio.to_thread(self.close)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def get_tools(self) -> list[AgentTool]:
        place = f"The project is {self._workspace}. A policy may refuse an operation, and then says why."
        return [
            make_shell(
                sandbox=self,
                name="sandbox_shell",
                description=f"Runs a bash command, each in a new shell. {place}",
            ),
            make_file_editor(
                sandbox=self,
                name="sandbox_file_editor",
                description=f"Views, creates and edits files, by absolute path. {place}",
            ),
        ]

    def execute_streaming(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        cancel_signal: threading.Event | None = None,
        **kwargs: Any,
    ) -> AsyncGenerator[StreamChunk | ExecutionResult, None]:
        return self._stream(
            _cd_and_env(cwd, env) + command, b"", timeout, cancel_signal
        )

    def execute_code_streaming(
        self,
        code: str,
        language: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        cancel_signal: threading.Event | None = None,
        **kwargs: Any,
    ) -> AsyncGenerator[StreamChunk | ExecutionResult, None]:
        if not LANGUAGE_PATTERN.fullmatch(language):
            raise ValueError(f"{language!r} is not the name of an interpreter")
        # A `python:run` rule can read code that is given with -c.
        inline = f"{language} -c {shlex.quote(code)}"
        is_inline = (
            language.startswith("python")
            and len(inline.encode()) < _MAX_COMMAND_BYTES // 2
        )
        script, stdin = (inline, b"") if is_inline else (language, code.encode())
        return self._stream(
            _cd_and_env(cwd, env) + script, stdin, timeout, cancel_signal
        )

    async def read_file(self, path: str, **kwargs: Any) -> bytes:
        return await self._on_file(path, f"cat -- {_quote_path(path)}")

    async def write_file(self, path: str, content: bytes, **kwargs: Any) -> None:
        folder = _quote_path(str(PurePosixPath(path).parent))
        await self._on_file(
            path,
            f"{{ test -d {folder} || mkdir -p -- {folder}; }} && cat >{_quote_path(path)}",
            content,
        )

    async def remove_file(self, path: str, **kwargs: Any) -> None:
        await self._on_file(path, f"rm -- {_quote_path(path)}")

    async def list_files(self, path: str, **kwargs: Any) -> list[FileInfo]:
        # A glob is safe for any name, but shows a folder that cannot be listed as
        # empty. So `ls` checks first.
        script = (
            f"ls -A -- {_quote_path(path + '/')} >/dev/null && cd -- {_quote_path(path)} && shopt -s dotglob nullglob && "
            'for name in *; do if test -d "$name"; then printf "d%s/" "$name"; else printf "f%s/" "$name"; fi; done'
        )
        entries = os.fsdecode(await self._on_file(path, script)).split("/")[:-1]
        return [FileInfo(name=entry[1:], is_dir=entry[0] == "d") for entry in entries]

    async def _stream(
        self,
        script: str,
        stdin: bytes,
        timeout: float | None,
        cancel: threading.Event | None,
    ) -> AsyncGenerator[StreamChunk | ExecutionResult, None]:
        if len(script.encode()) > _MAX_COMMAND_BYTES:
            raise ValueError(
                f"the command is over {_MAX_COMMAND_BYTES} bytes; write it to a file, and run that"
            )
        out, err = outputs = _Output(), _Output()
        try:
            async with aclosing(
                _job.run(self._box, script, stdin, timeout, cancel)
            ) as events:
                async for event in events:
                    if isinstance(event, int):
                        yield ExecutionResult(
                            exit_code=event, stdout=out.text(), stderr=err.text()
                        )
                    elif text := outputs[event[0] - _job.STDOUT].add(event[1]):
                        yield StreamChunk(data=text, stream_type=_STREAMS[event[0]])
        except _job.Interrupted:
            if cancel is not None and cancel.is_set():
                raise SandboxAbortError(out.text(), err.text()) from None
            raise SandboxTimeoutError(timeout, out.text(), err.text()) from None

    async def _on_file(self, path: str, script: str, stdin: bytes = b"") -> bytes:
        content = bytearray()
        errors = _Output()
        status = 0
        try:
            async with aclosing(
                _job.run(
                    self._box, f"export LC_ALL=C; {script}", stdin, _FILE_SECONDS, None
                )
            ) as events:
                async for event in events:
                    if isinstance(event, int):
                        status = event
                    elif event[0] == _job.STDERR:
                        errors.add(event[1])
                    elif len(content) + len(event[1]) > _MAX_FILE_BYTES:
                        raise OSError(errno.EFBIG, "it is over 256 MiB", path)
                    else:
                        content += event[1]
        except _job.Interrupted:
            raise SandboxTimeoutError(_FILE_SECONDS) from None
        if status != 0:
            raise _failure(path, errors.text().strip())
        return bytes(content)


class _Output:
    """One stream as text. A character may be split between two pieces."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._kept: list[str] = []
        self._length = 0

    def add(self, piece: bytes) -> str:
        text = self._decoder.decode(piece)
        if self._length < _MAX_OUTPUT_CHARACTERS:
            self._kept.append(text[: _MAX_OUTPUT_CHARACTERS - self._length])
        self._length += len(text)
        return text

    def text(self) -> str:
        cut = self._length - _MAX_OUTPUT_CHARACTERS
        return "".join(self._kept) + (
            f"\n[{cut} more characters]"
            if cut > 0
            else self._decoder.decode(b"", final=True)
        )


def _cd_and_env(cwd: str | None, env: dict[str, str] | None) -> str:
    entering = "" if cwd is None else f"cd -- {_quote_path(cwd)} && "
    steps = entering + build_shell_env_prefix(env)
    return f"{steps}true || exit; " if steps else ""


def _quote_path(path: str) -> str:
    """Quotes a path for the shell. A utility would take a lone dash for its input."""
    return shlex.quote("./-" if path == "-" else path)


def _failure(path: str, message: str) -> OSError:
    """Turns a utility's error message into the matching `OSError`."""
    cause = next(
        (code for code in _CAUSES if message.endswith(os.strerror(code))), errno.EIO
    )
    if "bulkhead: policy denied" in message:
        cause = errno.EACCES
    if cause == errno.ENOENT:
        missing: OSError = SandboxPathNotFoundError(path)
        return missing
    return OSError(cause, message, path)
