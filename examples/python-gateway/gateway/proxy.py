"""Serves a client's connection. `Connection._request` takes the contract's steps in order."""

import asyncio
import contextlib
from http import HTTPStatus

import bulkhead_pb2 as pb
import channel
import h11
from decider import Decider, Permits
from dial import Dialler, unreachable
from exchange import Exchange
from headers import MARK
from peer import Peer
from refusal import HardDeny, Refusal
from request import Request
from tls import Tls
from urls import Origin

MAX_CLIENTS = 256
HEAD_SECONDS = 120
LINGER_SECONDS = 2


class Proxy:
    """What all connections share."""

    def __init__(self, setup: pb.Setup, decider: Decider) -> None:
        self.decider = decider
        self.dialler = Dialler(setup.egress.hosts)
        self.tls = Tls(setup.egress)
        self.routes = list(setup.egress.routes)
        self.fields = list(setup.egress.fields)
        self.notices: str = setup.notices
        self.connections: set[Connection] = set()

    async def serve(
        self, caller: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        client = Peer(h11.SERVER, reader, writer)
        if not (address := writer.get_extra_info("peername")):
            return client.drop()
        connection = Connection(self, caller, client, address[1])
        self.connections.add(connection)
        try:
            await connection.serve()
        finally:
            self.connections.remove(connection)


class Connection:
    def __init__(self, proxy: Proxy, caller: str, client: Peer, port: int) -> None:
        self._proxy = proxy
        self._caller = caller
        self._client = client
        self._port = port
        self._permits: Permits | None = None
        self._tunnel: Origin | None = None
        self._server: Peer | None = None
        self._cutting: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        # No task is cancelled to end it, so that each permit still gets its outcome.
        try:
            try:
                await self._requests()
            except h11.RemoteProtocolError as error:
                await self._refuse(Refusal(error.error_status_hint, str(error)))
            except Refusal as refusal:
                await self._refuse(refusal)
            self._client.check()
            async with asyncio.timeout(HEAD_SECONDS):
                await self._client.close()
        except (OSError, h11.ProtocolError):
            pass
        finally:
            self._drop_server()
            if self._permits:
                self._permits.end()
            if self._cutting:
                await self._cutting
            # Unless it was closed above, the client must not take this for a reply's end.
            self._client.drop(reset=True)

    def _cut(self, denial: str | None) -> None:
        """Stops the connection at once, because a permit was revoked or the decider is
        gone.
        """

        async def tell_and_reset() -> None:
            # A notice finds its command by the socket, which must still be open.
            if denial:
                await channel.notify(self._proxy.notices, self._port, denial)
            self._client.drop(reset=True)

        self._client.stop()
        self._drop_server(reset=True)
        self._cutting = self._cutting or asyncio.create_task(tell_and_reset())

    def _drop_server(self, *, reset: bool = False) -> None:
        if self._server:
            self._server.drop(reset=reset)
            self._server = None

    async def _requests(self) -> None:
        if len(self._proxy.connections) > MAX_CLIENTS:
            raise Refusal(503, f"the gateway takes at most {MAX_CLIENTS} connections")
        while True:
            async with asyncio.timeout(HEAD_SECONDS):
                request = await self._client.receive()
            if not isinstance(request, h11.Request):
                return
            if self._permits is None:
                self._permits = await self._proxy.decider.register(
                    self._caller, self._cut
                )
            if request.method.upper() == b"CONNECT":
                await self._open_tunnel(request, self._permits)
                continue
            await self._request(request, self._permits)
            self._drop_server()
            if set(self._client.http.states.values()) != {h11.DONE}:
                return
            self._client.http.start_next_cycle()

    async def _dial(self, origin: Origin, permits: Permits) -> Peer:
        server, permit = await self._proxy.dialler.dial(origin, permits)
        self._server = server
        await permits.report(permit, pb.Outcome(ending=pb.ENDING_COMPLETED))
        self._client.check()
        return server

    async def _open_tunnel(self, request: h11.Request, permits: Permits) -> None:
        origin = Origin.parse(request.target.decode(), tls=True)
        async with asyncio.timeout(HEAD_SECONDS):
            is_bare = isinstance(await self._client.receive(), h11.EndOfMessage)
        if self._tunnel or request.method != b"CONNECT" or not is_bare:
            raise Refusal(400, "the CONNECT is malformed, or inside a tunnel")
        await self._dial(origin, permits)
        context = self._proxy.tls.to_client(origin.host)
        await self._client.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
        await self._client.start_tls(context)
        self._tunnel = origin

    async def _request(self, head: h11.Request, permits: Permits) -> None:
        request = Request(head, self._client, self._tunnel, self._proxy.routes)
        # A tunnel's first request has the connection that its CONNECT opened.
        server = self._server or await self._dial(request.target.origin, permits)
        try:
            request.check(self._caller)
            await request.read_fields(self._proxy.fields)
        except HardDeny as hard_deny:
            await _refuse_by(hard_deny, request, permits)
        request.input.body_bytes = await request.body.measure()
        ask = pb.Ask(http=request.input, traceparent=request.traceparent)
        permit = await permits.ask(ask)

        exchange = Exchange(request, self._client, server)
        async with contextlib.aclosing(exchange):
            try:
                if permit.awaits_usage:
                    reason = "has a token budget, and this gateway counts no tokens"
                    await _refuse_by(HardDeny("usage", reason), request, permits)
                reply = await exchange.begin(self._proxy.tls.to_servers)
            except (OSError, h11.ProtocolError) as error:
                raise unreachable(request.target.origin, error) from error
            finally:
                await permits.report(permit, exchange.outcome)
            await exchange.pass_on(reply)

    async def _refuse(self, refusal: Refusal) -> None:
        self._drop_server()
        self._client.check()
        if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError("the reply has begun")
        text = f"{refusal.text}\n".encode()
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(text)),
            (b"connection", b"close"),
        ]
        if refusal.status == 403:
            headers.append((MARK, b"refused"))
            await channel.notify(self._proxy.notices, self._port, refusal.text)
        status = HTTPStatus(refusal.status)
        async with asyncio.timeout(HEAD_SECONDS):
            await self._client.send(
                h11.Response(status_code=status, headers=headers, reason=status.phrase)
            )
            # h11 refuses a body in the answer to a HEAD.
            with contextlib.suppress(h11.LocalProtocolError):
                await self._client.send(h11.Data(data=text))
        # Closing a socket that has unread input resets it, and the client may lose the answer.
        if self._client.http.their_state not in (h11.DONE, h11.MUST_CLOSE):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await self._client.discard_input()


async def _refuse_by(hard_deny: HardDeny, request: Request, permits: Permits) -> None:
    """Has a hard deny logged. The policy is not asked, so the request spends nothing."""
    logged = pb.Floor(gate=hard_deny.gate, reason=hard_deny.reason, before_policy=True)
    await permits.refuse(pb.Ask(http=request.input), logged)
