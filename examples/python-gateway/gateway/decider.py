"""The client of the decider's gRPC service: the session, verdicts and outcomes.

Whatever goes wrong here denies the request.
"""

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
from channel import MAX_FRAME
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


class Session:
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

    def __init__(self, session: Session, caller: str, cut: Cut) -> None:
        self._session = session
        self._caller = caller
        self._number = next(session.numbers)
        session.connections[self._number] = cut

    async def ask(self, ask: pb.Ask) -> pb.Verdict:
        """Returns a permit, or raises `Refusal`."""
        ask.id = f"{self._session.instance}-{next(self._session.numbers)}"
        ask.caller = self._caller
        ask.connection = self._number
        reply = await self._call(pb.Request(decide=pb.Decide(asks=[ask])))
        if [verdict.id for verdict in reply.verdicts.verdicts] != [ask.id]:
            raise _undecided(reply.refused or "the reply has no verdict")
        verdict = reply.verdicts.verdicts[0]
        if verdict.cause not in (pb.CAUSE_PERMITTED, pb.CAUSE_EXEMPT):
            raise Refusal(403, verdict.denial)
        return verdict

    async def refuse(self, ask: pb.Ask, hard_deny: pb.Floor) -> NoReturn:
        """Has a refusal logged and worded. It stands whatever the decider answers."""
        ask.floor.CopyFrom(hard_deny)
        await self.ask(ask)
        raise Refusal(403, f"the request {hard_deny.reason}")

    async def report(self, permit: pb.Verdict, outcome: pb.Outcome) -> None:
        """Returns once the outcome is durable, or at once if no rule awaits it."""
        if permit.awaits_outcome:
            outcome.id = permit.id
            request = pb.Request(report=pb.Report(outcomes=[outcome]))
            # A failure must not become a refusal, which would tell the client that
            # nothing happened.
            with contextlib.suppress(Refusal):
                if (await self._call(request)).HasField("recorded"):
                    return
            raise ConnectionAbortedError("the outcome was not recorded")

    def end(self) -> None:
        del self._session.connections[self._number]
        self._session.outbox.put_nowait(pb.FromCheckpoint(ended=self._number))

    async def _call(self, request: pb.Request) -> pb.Reply:
        request.version = VERSION
        try:
            return await self._session.stub.Call(request, timeout=REPLY_SECONDS)
        except (grpc.RpcError, grpc.aio.UsageError) as error:
            raise _undecided("the decider did not answer") from error


class Decider:
    def __init__(self, endpoint: str) -> None:
        path = os.path.join(os.path.dirname(endpoint), "grpc.sock")
        self._address = f"unix:{quote(path)}"
        self._session: Session | None = None
        self._welcomed = asyncio.Event()

    async def attend(self) -> None:
        """Keeps a session open, under a new name each time that the decider comes back."""
        while True:
            channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
            async with channel:
                with contextlib.suppress(grpc.RpcError):
                    await self._attend_once(Session(DeciderStub(channel)))
            await asyncio.sleep(RETRY_SECONDS)

    async def _attend_once(self, session: Session) -> None:
        try:
            async for message in session.stub.Attend(session.messages()):
                match message.WhichOneof("body"):
                    case "welcome":
                        self._session = session
                        self._welcomed.set()
                    case "close":
                        await session.close_connections(message.close)
                    case "refused":
                        raise RuntimeError(f"the decider refuses: {message.refused}")
        finally:
            self._session = None
            self._welcomed.clear()
            session.end()

    async def register(self, caller: str, cut: Cut) -> Permits:
        """Gives a client's connection its number, once the gateway has a session."""
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                while self._session is None:
                    await self._welcomed.wait()
                return Permits(self._session, caller, cut)
        except TimeoutError:
            raise _undecided("the decider is not there") from None
