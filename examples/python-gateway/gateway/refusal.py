"""The ways in which a request is stopped."""


class Refusal(Exception):
    """Ends a request with the gateway's own answer."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text


class HardDeny(Exception):
    """A refusal that no permit lifts. The decider logs it and words the denial.

    `reason` completes the sentence "'<resource>' ...".
    """

    def __init__(self, gate: str, reason: str) -> None:
        super().__init__(reason)
        self.gate = gate
        self.reason = reason
