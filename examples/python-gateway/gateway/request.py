"""A client's request: what is asked about it, and what the server is sent."""

from collections.abc import Iterable

import bulkhead_pb2 as pb
import credentials
import fields
import h11
from body import Body
from headers import end_to_end, tokens, values, without
from peer import Peer
from refusal import HardDeny
from urls import Origin, Target


class Request:
    def __init__(
        self,
        head: h11.Request,
        client: Peer,
        tunnel: Origin | None,
        routes: Iterable[pb.EgressSetup.Route],
    ) -> None:
        self._received = list(head.headers)
        # Only these are checked, since only these reach the server.
        self._headers = without(
            end_to_end(self._received), b"host", b"content-length", b"expect"
        )
        self.target = target = Target.parse(head.target.decode(), tunnel)
        self.body = Body(client, self._received)
        self.route = next((r for r in routes if target.is_among(r.destinations)), None)
        self.traceparent = b",".join(values(self._headers, b"traceparent")).decode(
            "latin-1"
        )
        self.input = pb.HttpInput(
            host=target.origin.host,
            port=target.origin.port,
            method=head.method.upper().decode(),
            path=target.path,
            intercepted=tunnel is not None,
        )

    def check(self, caller: str) -> None:
        """Raises `HardDeny` for a request that no policy may permit."""
        origin = self.target.origin
        for host in values(self._received, b"host"):
            if Origin.parse(host.decode("latin-1"), tls=origin.tls).host != origin.host:
                raise HardDeny("authority", "has a Host header that names another host")
        if b"websocket" in tokens(self._received, b"upgrade"):
            raise HardDeny(
                "protocol", "is a WebSocket, which this gateway does not carry"
            )
        if self.route:
            credentials.check(self.route, caller, origin.tls, self._headers)

    async def read_fields(self, tables: Iterable[pb.EgressSetup.Field]) -> None:
        wanted = [table for table in tables if self.target.is_among(table.destinations)]
        whole = await self.body.hold() if wanted else None
        for field in wanted:
            value = fields.read(field, self._headers, self.target.query, whole)
            if value is not None:
                self.input.fields.add(name=field.name, value=value)

    def head_for_server(self) -> h11.Request:
        """Builds the head to send. It holds the secret, so it is only for a permitted
        request.
        """
        headers = self._headers
        if self.route:
            headers = credentials.inject(self.route, headers)
        host = (b"host", self.target.origin.authority.encode())
        return h11.Request(
            method=self.input.method,
            target=self.target.path + self.target.query,
            headers=[host, *headers, *self.body.framing()],
        )
