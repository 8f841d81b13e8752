"""One command in the box: its output as it comes, its time limit and its end."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import cast

from ._box import Box

STDOUT, STDERR = 1, 2
_POLL_SECONDS = 0.05
# The time between SIGTERM and SIGKILL.
_GRACE_SECONDS = 2
# Once this many pieces of output are unread, the command has to wait.
_BACKLOG = 16


class Interrupted(Exception):
    """The command's time is over, or its cancel signal is set."""


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.pieces: list[tuple[int, bytes]] = []
        self.changed = asyncio.Event()
        self.exited = asyncio.Event()
        self.is_closed = False

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.pieces.append((fd, data))
        self.changed.set()
        if len(self.pieces) >= _BACKLOG:
            for pipe in self.pipes():
                pipe.pause_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # uvloop's transports do not derive from asyncio's, so `isinstance` would deny them.
        self.transport = cast(asyncio.SubprocessTransport, transport)

    def process_exited(self) -> None:
        self.exited.set()
        self.changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        self.changed.set()

    def pipes(self) -> list[asyncio.ReadTransport]:
        pipes = map(self.transport.get_pipe_transport, (STDOUT, STDERR))
        return [
            cast(asyncio.ReadTransport, pipe)
            for pipe in pipes
            if pipe and not pipe.is_closing()
        ]

    async def take(self) -> list[tuple[int, bytes]]:
        """Returns the output that has come, after waiting briefly for some."""
        await _wait_for(self.changed, _POLL_SECONDS)
        self.changed.clear()
        pieces, self.pieces = self.pieces, []
        for pipe in self.pipes():
            pipe.resume_reading()
        return pieces


async def _wait_for(event: asyncio.Event, seconds: float) -> bool:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def run(
    box: Box,
    script: str,
    stdin: bytes,
    timeout: float | None,
    cancel: threading.Event | None,
) -> AsyncGenerator[tuple[int, bytes] | int, None]:
    """Yields each piece of output with its stream, and last the status. However this ends, the command does too."""
    deadline = None if timeout is None else time.monotonic() + timeout

    def check() -> None:
        if (cancel is not None and cancel.is_set()) or (
            deadline is not None and time.monotonic() >= deadline
        ):
            raise Interrupted

    check()
    transport, listener = await asyncio.get_running_loop().subprocess_exec(
        _Listener,
        *box.command(script),
        cwd=box.folder,
        env=box.environment,
        start_new_session=True,
    )
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        if not pipe.is_closing():
            pipe.write(stdin)
            pipe.write_eof()
        # A background job may hold the pipes open, so after the exit they are read only a few times more.
        reads_left = 4
        while reads_left and not (listener.is_closed and not listener.pieces):
            if listener.exited.is_set():
                reads_left -= 1
            else:
                check()
            for piece in await listener.take():
                yield piece
        status = transport.get_returncode() or 0
        yield status if status >= 0 else 128 - status
    finally:
        try:
            if not listener.exited.is_set():
                with suppress(ProcessLookupError):
                    transport.terminate()
                await _wait_for(listener.exited, _GRACE_SECONDS)
        finally:
            transport.close()
