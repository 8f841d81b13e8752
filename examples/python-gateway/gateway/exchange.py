"""Carries one permitted request to its server, and the reply back. It decides nothing."""

import asyncio
import contextlib
import ssl

import bulkhead_pb2 as pb
import h11
from credentials import Scrubber
from headers import end_to_end, values, without
from peer import Peer
from request import Request


class Exchange:
    """One request and its reply. The two directions run at once, since a server may
    answer before it has read the body.
    """

    def __init__(self, request: Request, client: Peer, server: Peer) -> None:
        self._request = request
        self._client = client
        self._server = server
        self._upload: asyncio.Task[None] | None = None
        # The outcome to report if the exchange gets no further.
        self.outcome = pb.Outcome(ending=pb.ENDING_FAILED)

    async def begin(self, tls: ssl.SSLContext) -> h11.Response:
        """Returns the head of the reply, of which the client has seen nothing."""
        head, origin = self._request.head_for_server(), self._request.target.origin
        if origin.tls:
            await self._server.start_tls(tls, origin.host)
        self._server.check()
        self.outcome.ending = pb.ENDING_INDETERMINATE
        # Until the body has ended, all that was decided may yet be delivered.
        self.outcome.body_bytes = self._request.input.body_bytes
        self._upload = asyncio.create_task(self._send(head))
        while not isinstance(event := await self._server.receive(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError("the server hung up")
        self.outcome.ending = pb.ENDING_COMPLETED
        self.outcome.status = event.status_code
        return event

    async def _send(self, head: h11.Request) -> None:
        sent = 0
        try:
            await self._server.send(head)
            async for data in self._request.body.chunks():
                if sent + len(data) > self._request.input.body_bytes:
                    raise ConnectionAbortedError("the body is larger than was decided")
                sent += len(data)
                await _send_data(self._server, data)
            self.outcome.body_bytes = sent
            await self._server.send(h11.EndOfMessage())
            await self._client.watch()
        except (OSError, h11.ProtocolError):
            self.outcome.body_bytes = sent
            # This also ends the wait for the reply.
            self._server.drop(reset=True)

    async def pass_on(self, reply: h11.Response) -> None:
        route = self._request.route
        scrubber = Scrubber(route.secret) if route else None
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
        if self._upload:
            self._upload.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._upload


async def _send_data(peer: Peer, data: bytes) -> None:
    # An empty chunk would end the body.
    if data:
        await peer.send(h11.Data(data=data))
