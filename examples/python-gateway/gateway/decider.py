"""The decider's gRPC service: presence, verdicts and outcomes. Whatever goes wrong here denies."""

import asyncio
import contextlib
import itertools
import os
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NoReturn
from urllib.parse import quote

import bulkhead_pb2 as pb
import grpc
from bulkhead_pb2_grpc import DeciderStub
from link import MAX_FRAME
from refusal import Refusal
from settings import VERSION

REPLY_SECONDS = 10
RETRY_SECONDS = 0.01
CHANNEL_OPTIONS = [
    # Some versions would give the socket's path, which is not a valid authority.
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", MAX_FRAME),
    # A request that is sent twice may count twice.
    ("grpc.enable_retries", 0),
    # A new channel must not inherit the last one's back-off, which starts at a second.
    ("grpc.use_local_subchannel_pool", 1),
]

# Stops a connection before it returns. It is given the denial, if there is one.
Cut = Callable[[str | None], None]


def _undecided(cause: str) -> Refusal:
    return Refusal(403, f"the request could not be evaluated ({cause})")


class Presence:
    """One `Attend` stream. Permits and connection numbers last only as long as it does."""

    def __init__(self, stub: DeciderStub) -> None:
        self.stub = stub
        self.instance = secrets.token_hex(16)
        self.numbers = itertools.count(1)
        self.connections: dict[int, Cut] = {}
        self.outbox: asyncio.Queue[pb.FromCheckpoint | None] = asyncio.Queue()

    async def messages(self) -> AsyncIterator[pb.FromCheckpoint]:
        hello = pb.FromCheckpoint.Hello(version=VERSION, instance=self.instance)
        yield pb.FromCheckpoint(hello=hello)
        while (message := await self.outbox.get()) is not None:
            yield message

    async def close_connections(self, order: pb.CloseConnections) -> None:
        for closing in order.closing:
            if cut := self.connections.get(closing.connection):
                cut(closing.denial)
        # An aborted transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)
        self.outbox.put_nowait(pb.FromCheckpoint(closed=True))

    def end(self) -> None:
        self.outbox.put_nowait(None)
        for cut in self.connections.values():
            cut(None)


class Permits:
    """The asks of one client's connection, which come one at a time."""

    def __init__(self, presence: Presence, caller: str, cut: Cut) -> None:
        self._presence = presence
        self._caller = caller
        self._number = next(presence.numbers)
        presence.connections[self._number] = cut

    async def ask(self, ask: pb.Ask) -> pb.Verdict:
        """Returns a permit, or raises `Refusal`."""
        ask.id = f"{self._presence.instance}-{next(self._presence.numbers)}"
        ask.caller = self._caller
        ask.connection = self._number
        reply = await self._call(pb.Request(decide=pb.Decide(asks=[ask])))
        if [verdict.id for verdict in reply.verdicts.verdicts] != [ask.id]:
            raise _undecided(reply.refused or "the reply has no verdict")
        verdict = reply.verdicts.verdicts[0]
        if verdict.cause not in (pb.CAUSE_PERMITTED, pb.CAUSE_EXEMPT):
            raise Refusal(403, verdict.denial)
        return verdict

    async def refuse(self, ask: pb.Ask, floor: pb.Floor) -> NoReturn:
        """Has a refusal logged and worded. It stands whatever the decider answers."""
        ask.floor.CopyFrom(floor)
        await self.ask(ask)
        raise Refusal(403, f"the request {floor.reason}")

    async def report(self, permit: pb.Verdict, outcome: pb.Outcome) -> None:
        """Returns once the outcome is durable, or at once if no rule awaits it."""
        if permit.awaits_outcome:
            outcome.id = permit.id
            request = pb.Request(report=pb.Report(outcomes=[outcome]))
            # Not a refusal, which would tell the client that nothing happened.
            with contextlib.suppress(Refusal):
                if (await self._call(request)).HasField("recorded"):
                    return
            raise ConnectionAbortedError("the outcome was not recorded")

    def end(self) -> None:
        del self._presence.connections[self._number]
        self._presence.outbox.put_nowait(pb.FromCheckpoint(ended=self._number))

    async def _call(self, request: pb.Request) -> pb.Reply:
        request.version = VERSION
        try:
            return await self._presence.stub.Call(request, timeout=REPLY_SECONDS)
        except (grpc.RpcError, grpc.aio.UsageError) as error:
            raise _undecided("the decider did not answer") from error


class Decider:
    def __init__(self, endpoint: str) -> None:
        path = os.path.join(os.path.dirname(endpoint), "grpc.sock")
        self._address = f"unix:{quote(path)}"
        self._presence: Presence | None = None
        self._welcomed = asyncio.Event()

    async def attend(self) -> None:
        """Stays present, under a new name each time that the decider comes back."""
        while True:
            channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
            async with channel:
                with contextlib.suppress(grpc.RpcError):
                    await self._attend_once(Presence(DeciderStub(channel)))
            await asyncio.sleep(RETRY_SECONDS)

    async def _attend_once(self, presence: Presence) -> None:
        try:
            async for message in presence.stub.Attend(presence.messages()):
                match message.WhichOneof("body"):
                    case "welcome":
                        self._presence = presence
                        self._welcomed.set()
                    case "close":
                        await presence.close_connections(message.close)
                    case "refused":
                        raise RuntimeError(f"the decider refuses: {message.refused}")
        finally:
            self._presence = None
            self._welcomed.clear()
            presence.end()

    async def enrol(self, caller: str, cut: Cut) -> Permits:
        """Numbers a connection, once the gateway is present."""
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                while self._presence is None:
                    await self._welcomed.wait()
                return Permits(self._presence, caller, cut)
        except TimeoutError:
            raise _undecided("the decider is not there") from None
