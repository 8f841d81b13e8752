"""Opens a connection to a server, under both `net:connect` decisions."""

import asyncio
import socket
from collections.abc import Iterable
from ipaddress import ip_address

import bulkhead_pb2 as pb
import h11
import hard_denies
from decider import Permits
from peer import Peer
from refusal import Refusal
from urls import Origin

LOOKUP_SECONDS = 30
CONNECT_SECONDS = 10
MAX_ADDRESSES = 8


def unreachable(origin: Origin, error: Exception) -> Refusal:
    # h11 quotes the bytes that it cannot parse, and those could hold a secret.
    is_malformed = isinstance(error, h11.ProtocolError)
    cause = "its reply is not HTTP/1.1" if is_malformed else str(error) or "timed out"
    return Refusal(502, f"no reply from {origin.host}:{origin.port}: {cause}")


class Dialler:
    def __init__(self, hosts: Iterable[pb.EgressSetup.Host]) -> None:
        self._hosts = {host.name: host for host in hosts}

    async def dial(self, origin: Origin, permits: Permits) -> tuple[Peer, pb.Verdict]:
        """Returns the connection, and the permit whose outcome it is."""
        by_name = pb.ConnectInput(host=origin.host, port=origin.port)
        await permits.ask(pb.Ask(connect=by_name, intermediate=True, no_outcome=True))

        if fixed := self._hosts.get(origin.host):
            addresses, port = [ip_address(fixed.ip)], fixed.port or origin.port
        else:
            addresses, port = await _resolve(origin), origin.port

        failure = OSError("it has no address")
        for address in addresses[:MAX_ADDRESSES]:
            ask = pb.Ask(connect=by_name)
            ask.connect.ip = str(address)
            if kind := hard_denies.classify(address, from_hosts=fixed is not None):
                reason = f"leads to {address} ({kind}), which no permit opens"
                await permits.refuse(ask, pb.Floor(gate="address", reason=reason))
            permit = await permits.ask(ask)
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    streams = await asyncio.open_connection(str(address), port)
                return Peer(h11.CLIENT, *streams), permit
            except OSError as error:
                failure = error
                await permits.report(permit, pb.Outcome(ending=pb.ENDING_FAILED))
        raise unreachable(origin, failure)


async def _resolve(origin: Origin) -> list[hard_denies.Address]:
    try:
        async with asyncio.timeout(LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(
                origin.host, None, type=socket.SOCK_STREAM
            )
    except OSError as error:
        raise unreachable(origin, error) from error
    addresses = [ip_address(entry[4][0]) for entry in found]
    # A rule on an IPv4 address must see it as one.
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]
