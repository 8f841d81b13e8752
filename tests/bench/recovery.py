"""The time from SIGKILL of a service to the end of the next call that needs it."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from measure import BenchError, Pair, Sample
from test_box import TestBox

# The supervisor delays the restart of a service that dies sooner than this after its
# start.
REST_SECONDS = 0.3
SERVER = '[mcp.echo]\ntype = "stdio"\ncommand = ["cat", "-u"]\n'
MAY_START = 'permit (principal, action == Box::Action::"shell:spawn", resource);\n'
PING = '{"jsonrpc":"2.0","method":"notifications/initialized"}'
READ = "cat small-file"
CALLS = {
    "decider": READ,
    "egress": "curl -s denied.test | grep -q default-deny && echo hello",
    "files": READ,
    "mcp": f"echo '{PING}' | mcp-echo | grep -q initialized && echo hello",
    "python": "python3 -Sc 'print(\"hello\")'",
    "shell": READ,
}


@dataclass(frozen=True)
class Recovery:
    service: str

    @contextmanager
    def set_up(self, test_box: TestBox) -> Iterator[Pair]:
        (test_box.project / "small-file").write_text("hello\n")
        test_box.add_rules(MAY_START)
        with test_box.workers(SERVER) as (boxed, _):

            def call(kill: bool) -> Sample:
                time.sleep(REST_SECONDS)
                pid = test_box.services()[self.service]
                start = time.perf_counter()
                if kill:
                    os.kill(pid, signal.SIGKILL)
                # A call that the dying service had accepted may fail.
                for _ in range(3):
                    sample = boxed.run(CALLS[self.service])
                    if sample.status == 0:
                        break
                seconds = time.perf_counter() - start
                if (test_box.services()[self.service] != pid) != kill:
                    raise BenchError(f"{self.service} was not restarted as expected")
                # A denial may be printed before the result.
                output = sample.output.rstrip().rpartition("\n")[2]
                return replace(sample, amount=seconds, output=output)

            boxed.run("true")
            yield Pair(
                lambda: call(True), lambda: call(False), ["hello"], warm_up_runs=1
            )
