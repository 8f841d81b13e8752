"""The addresses that no permit opens."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address

_UNROUTED = [ip_network("0.0.0.0/8"), ip_network("::/128")]
# The cloud metadata addresses that are not link-local.
_METADATA = {
    ip_address("100.100.100.200"),  # Alibaba
    ip_address("fd00:ec2::254"),  # Amazon
    ip_address("fd00:ec2::23"),  # Amazon, for a pod's identity
    ip_address("168.63.129.16"),  # Azure
    ip_address("fd20:ce::254"),  # Google
    ip_address("192.0.0.192"),  # Oracle
    ip_address("fd00:c1::a9fe:a9fe"),  # Oracle
}
# Compatible, mapped, translated and NAT64 addresses end in an IPv4 one.
_ENDS_IN_IPV4 = [
    IPv6Network(prefix)
    for prefix in ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")
]
# Only the network's operator knows where these hold their IPv4 address.
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")


def classify(address: Address, *, from_hosts: bool = False) -> str | None:
    """What kind of closed address this is, or `None` if it is left to the policy."""
    if address.is_loopback:
        return None if from_hosts else "loopback"
    if address.is_link_local:
        return "link-local"
    if any(address in network for network in _UNROUTED):
        return "unspecified"
    if address in _METADATA:
        return "cloud metadata"
    if address in _LOCAL_NAT64:
        return "local NAT64"
    return next(filter(None, map(classify, _embedded(address))), None)


def _embedded(address: Address) -> list[IPv4Address]:
    if isinstance(address, IPv4Address):
        return []
    if any(address in network for network in _ENDS_IN_IPV4):
        return [IPv4Address(address.packed[-4:])]
    if address.sixtofour:
        return [address.sixtofour]
    return list(address.teredo or ())
