"""One HTTP/1.1 connection, to a client or to a server. h11 does all the parsing and framing."""

import asyncio
import socket
import ssl
import struct

import h11

MAX_HEAD = 64 << 10
READ_SIZE = 64 << 10
HANDSHAKE_SECONDS = 30


class Peer:
    def __init__(
        self,
        role: type[h11.CLIENT] | type[h11.SERVER],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.http = h11.Connection(role, MAX_HEAD)
        self._role = role
        self._reader = reader
        self._writer = writer
        # The TCP transport, which stays the same when TLS starts.
        self._transport = writer.transport
        self._is_stopped = False

    async def receive(self) -> object:
        """The next h11 event. Cancelling this loses nothing."""
        while True:
            self.check()
            if (event := self.http.next_event()) is not h11.NEED_DATA:
                return event
            self.http.receive_data(await self._reader.read(READ_SIZE))

    async def send(self, event: h11.Event) -> None:
        self.check()
        if data := self.http.send(event):
            self._writer.write(data)
            await self._writer.drain()

    async def watch(self) -> None:
        """Raises if the peer hangs up. What it sends meanwhile is kept for `receive`."""
        while len(self.http.trailing_data[0]) < MAX_HEAD:
            if not (data := await self._reader.read(READ_SIZE)):
                raise ConnectionResetError("the client hung up")
            self.http.receive_data(data)

    async def start_tls(self, context: ssl.SSLContext, host: str | None = None) -> None:
        self.check()
        await self._writer.start_tls(
            context, server_hostname=host, ssl_handshake_timeout=HANDSHAKE_SECONDS
        )
        self.http = h11.Connection(self._role, MAX_HEAD)

    async def discard_input(self) -> None:
        while await self._reader.read(READ_SIZE):
            self.check()

    def check(self) -> None:
        if self._is_stopped:
            raise ConnectionAbortedError("the connection was cut")

    def stop(self) -> None:
        """Nothing more is received or sent, not even what has been read already."""
        self._is_stopped = True

    def drop(self, *, reset: bool = False) -> None:
        """Closes at once. A reset also discards what the kernel has yet to send."""
        self.stop()
        connection = self._transport.get_extra_info("socket")
        if connection.fileno() < 0:
            return
        if reset:
            no_linger = struct.pack("ii", 1, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self._transport.abort()

    async def close(self) -> None:
        self._writer.close()
        await self._writer.wait_closed()
