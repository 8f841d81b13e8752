"""Serves a client's connection. `Connection._request` takes the contract's steps in order."""

import asyncio
import contextlib
from http import HTTPStatus

import bulkhead_pb2 as pb
import credentials
import fields
import h11
import link
from body import Body
from decider import Decider, Permits
from dial import Dialler, unreachable
from exchange import Exchange
from headers import MARK, end_to_end, tokens, values, without
from peer import Peer
from refusal import Floor, Refusal
from tls import Tls
from urls import Origin, Target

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
            return client.reset()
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
            self._client.reset()

    def _cut(self, denial: str | None) -> None:
        async def tell_and_reset() -> None:
            # A notice finds its command by the socket, which must still be open.
            if denial:
                await link.notify(self._proxy.notices, self._port, denial)
            self._client.reset()

        self._client.stop()
        self._drop_server()
        self._cutting = self._cutting or asyncio.create_task(tell_and_reset())

    def _drop_server(self) -> None:
        if self._server:
            self._server.reset()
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
                self._permits = await self._proxy.decider.enrol(self._caller, self._cut)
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

    async def _request(self, request: h11.Request, permits: Permits) -> None:
        target = Target.parse(request.target.decode(), self._tunnel)
        origin, received = target.origin, list(request.headers)
        body = Body(self._client, received)
        # What is checked below is what the server gets.
        headers = without(end_to_end(received), b"host", b"content-length", b"expect")
        # A tunnel's first request has the connection that its CONNECT opened.
        server = self._server or await self._dial(origin, permits)

        http = pb.HttpInput(
            host=origin.host,
            port=origin.port,
            method=request.method.upper().decode(),
            path=target.path,
            intercepted=origin.tls,
        )
        routes = (r for r in self._proxy.routes if target.is_among(r.destinations))
        route = next(routes, None)
        try:
            for host in values(received, b"host") if self._tunnel else []:
                if Origin.parse(host.decode("latin-1"), tls=True).host != origin.host:
                    raise Floor("authority", "names another host than its tunnel's")
            if b"websocket" in tokens(received, b"upgrade"):
                raise Floor("protocol", "is a WebSocket, which this gateway lacks")
            if route:
                credentials.check(route, self._caller, origin.tls, headers)
            wanted = [f for f in self._proxy.fields if target.is_among(f.destinations)]
            whole = await body.hold() if wanted else None
            for field in wanted:
                value = fields.read(field, headers, target.query, whole)
                if value is not None:
                    http.fields.add(name=field.name, value=value)
        except Floor as floor:
            await _refuse_by(floor, http, permits)

        http.body_bytes = await body.measure()
        traceparent = b",".join(values(headers, b"traceparent")).decode("latin-1")
        permit = await permits.ask(pb.Ask(http=http, traceparent=traceparent))

        # How it has ended if the next step fails.
        outcome = pb.Outcome(ending=pb.ENDING_FAILED)
        async with contextlib.AsyncExitStack() as stack:
            try:
                if permit.awaits_usage:
                    reason = (
                        "is under a token budget, and this gateway counts no tokens"
                    )
                    await _refuse_by(Floor("usage", reason), http, permits)
                head = h11.Request(
                    method=http.method,
                    target=target.path + target.query,
                    headers=[
                        (b"host", origin.authority.encode()),
                        *(credentials.inject(route, headers) if route else headers),
                        *body.framing(),
                    ],
                )
                if origin.tls:
                    await server.start_tls(self._proxy.tls.to_servers, origin.host)
                server.check()

                outcome.ending = pb.ENDING_INDETERMINATE
                exchange = Exchange(self._client, server, head, body)
                stack.push_async_callback(exchange.aclose)
                try:
                    reply = await exchange.reply()
                finally:
                    outcome.body_bytes = exchange.body_bytes
                outcome.ending, outcome.status = pb.ENDING_COMPLETED, reply.status_code
                if not exchange.is_sent:
                    outcome.body_bytes = http.body_bytes
            except (OSError, h11.ProtocolError) as error:
                raise unreachable(origin, error) from error
            finally:
                await permits.report(permit, outcome)
            scrubber = credentials.Scrubber(route.secret) if route else None
            await exchange.pass_on(reply, scrubber)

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
            await link.notify(self._proxy.notices, self._port, refusal.text)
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


async def _refuse_by(floor: Floor, http: pb.HttpInput, permits: Permits) -> None:
    """The policy is not asked, so the request spends nothing."""
    logged = pb.Floor(gate=floor.gate, reason=floor.reason, before_policy=True)
    await permits.refuse(pb.Ask(http=http), logged)
