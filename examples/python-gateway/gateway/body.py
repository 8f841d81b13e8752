"""A request's body: measured before the request is decided, and read to its end afterwards."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import h11
from headers import Headers, values
from peer import Peer
from refusal import Refusal

MAX_HELD = 1 << 20
HOLD_SECONDS = 3
PAUSE_SECONDS = 120
# The size of a body whose end has not been seen. It fails any cap.
UNMEASURED = 1 << 40


class Body:
    def __init__(self, client: Peer, headers: Headers) -> None:
        lengths = values(headers, b"content-length")
        self._is_chunked = bool(values(headers, b"transfer-encoding"))
        if lengths and self._is_chunked:
            raise Refusal(400, "the body has both a length and chunks")
        self._length = int(lengths[0]) if lengths else None
        if (self._length or 0) > UNMEASURED:
            raise Refusal(413, "the body is too large")
        self._client = client
        self._held = bytearray()
        self._has_ended = False

    async def hold(self) -> bytes | None:
        """Reads and returns the whole body, or `None` if it is too large or too slow."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                while not self._has_ended and len(self._held) <= MAX_HELD:
                    self._held += await self._read()
        return bytes(self._held) if self._has_ended else None

    async def measure(self) -> int:
        """Returns a size that is never less than what `chunks` gives. h11 holds a
        client to the length that it stated.
        """
        if self._is_chunked and (whole := await self.hold()) is not None:
            self._length, self._is_chunked = len(whole), False
        return UNMEASURED if self._is_chunked else (self._length or 0)

    def framing(self) -> Headers:
        if self._is_chunked:
            return [(b"transfer-encoding", b"chunked")]
        if self._length is None:
            return []
        return [(b"content-length", b"%d" % self._length)]

    async def chunks(self) -> AsyncIterator[bytes]:
        yield bytes(self._held)
        while not self._has_ended:
            async with asyncio.timeout(PAUSE_SECONDS):
                data = await self._read()
            yield data

    async def _read(self) -> bytes:
        if self._client.http.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, headers=[])
            await self._client.send(go_on)
        event = await self._client.receive()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        self._has_ended = True
        return b""
