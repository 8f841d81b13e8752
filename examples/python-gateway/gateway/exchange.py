"""Carries one permitted request to its server, and the reply back. It decides nothing."""

import asyncio
import contextlib

import h11
from body import UNMEASURED, Body
from credentials import Scrubber
from headers import end_to_end, values, without
from peer import Peer


class Exchange:
    """The two directions run at once, since a server may answer before it has read the body."""

    def __init__(self, client: Peer, server: Peer, head: h11.Request, body: Body):
        self._client = client
        self._server = server
        self.body_bytes = 0
        self.is_sent = False
        self._upload = asyncio.create_task(self._send(head, body))

    async def _send(self, head: h11.Request, body: Body) -> None:
        try:
            await self._server.send(head)
            async for data in body.chunks():
                self.body_bytes += len(data)
                if self.body_bytes > UNMEASURED:
                    raise ConnectionAbortedError("the body is larger than was decided")
                await _send_data(self._server, data)
            await self._server.send(h11.EndOfMessage())
            self.is_sent = True
            await self._client.watch()
        except (OSError, h11.ProtocolError):
            # This also ends the wait for the reply.
            self._server.reset()

    async def reply(self) -> h11.Response:
        while not isinstance(event := await self._server.receive(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError("the server hung up")
        return event

    async def pass_on(self, reply: h11.Response, scrubber: Scrubber | None) -> None:
        headers, reason = end_to_end(reply.headers), reply.reason
        if values(list(reply.headers), b"transfer-encoding"):
            headers = without(headers, b"content-length")
        if scrubber:
            headers, reason = scrubber.headers(headers), scrubber.whole(reason)
        await self._client.send(
            h11.Response(status_code=reply.status_code, headers=headers, reason=reason)
        )
        while isinstance(event := await self._server.receive(), h11.Data):
            data = bytes(event.data)
            await _send_data(self._client, scrubber.feed(data) if scrubber else data)
        if scrubber:
            await _send_data(self._client, scrubber.finish())
        await self._client.send(h11.EndOfMessage())

    async def aclose(self) -> None:
        self._upload.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._upload


async def _send_data(peer: Peer, data: bytes) -> None:
    # An empty chunk would end the body.
    if data:
        await peer.send(h11.Data(data=data))
