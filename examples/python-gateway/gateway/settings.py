"""Says which set-ups this gateway can honour. It lists what is implemented, so that a setting
which the contract gains later is refused too."""

import bulkhead_pb2 as pb

VERSION = 1

# The fields of each message that this gateway implements.
_EGRESS = {
    "box_id",
    "ca_certificate_pem",
    "ca_key_pem",
    "extra_roots_pem",
    "fields",
    "hosts",
    "networks",
    "routes",
    "run_id",
    # Its parts are checked on their own.
    "proxy",
    # These ask for nothing without `mcp_servers` and the OTLP receiver.
    "mcp_socket",
    "relays_to_log",
}
_ROUTE = {
    "destinations",
    "header",
    "holders",
    "inject_always",
    "name",
    "placeholder",
    "prefix",
    "secret",
}
_FIELD = {"destinations", "form", "json", "name", "scale"}
_HOST = {"ip", "name", "port"}

# What the operator calls each setting, for the refusal.
_NAMES = {
    "aws": "an aws:// secret",
    "basic_auth": 'secret.placement = "basic_auth"',
    "git_socket": "a rule on git:push",
    "http": "an upstream proxy (set network.upstream_proxy = false)",
    "https": "an upstream proxy (set network.upstream_proxy = false)",
    "mcp_servers": "an [mcp] server over HTTP",
    "param": 'secret.placement = "query_param"',
    "prices": "a rule on cost_micros",
    "renewed": "a secret that is read at each request (a log-in, file:// or aws://)",
    "targets": "[telemetry]",
    "tunnels": "network.tunnels",
}


def refusal(setup: pb.Setup) -> str | None:
    """A line for each thing that the set-up asks for and this gateway does not do."""
    if setup.version != VERSION:
        return f"this gateway speaks contract version {VERSION}, not {setup.version}"
    if not setup.HasField("egress"):
        return "this program is a gateway, and can only be [checkpoint.egress]"
    egress = setup.egress
    parts = [
        (egress, _EGRESS, ""),
        (egress.proxy, {"except"}, ""),
        *((route, _ROUTE, f" in [{route.name}]") for route in egress.routes),
        *((field, _FIELD, f" in [fields.{field.name}]") for field in egress.fields),
        *((host, _HOST, " in network.hosts") for host in egress.hosts),
    ]
    missing = {
        _NAMES.get(field.name, field.name) + place
        for message, implemented, place in parts
        for field, _ in message.ListFields()
        if field.name not in implemented
    }
    whole = egress.SerializeToString()
    egress.DiscardUnknownFields()
    if egress.SerializeToString() != whole:
        missing.add("a setting that is newer than its stubs (generate them again)")
    lines = (f"this gateway does not implement {name}" for name in sorted(missing))
    return "\n".join(lines) or None
