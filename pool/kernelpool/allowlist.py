"""Which hosts and addresses a sandbox may reach. These are pure functions."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

WEB_PORTS = (80, 443)

_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9_-]{0,62}")
_ENTRY = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<host>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_LOOPBACK = (ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1"))
# IPv6 addresses that end in the IPv4 address which they reach: mapped, and NAT64.
_WRAPPERS = (ipaddress.ip_network("::ffff:0:0/96"), ipaddress.ip_network("64:ff9b::/96"))
_PUBLIC_V6 = ipaddress.ip_network("2000::/3")
# Global by some versions' `ipaddress`, yet not the internet: protocol assignments, tunnels into
# IPv4, and the address at which Azure's platform answers its machines.
_NOT_PUBLIC = tuple(
    map(ipaddress.ip_network, ("192.0.0.0/24", "2001::/23", "2002::/16", "168.63.129.16"))
)


def as_address(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def as_name(host: str) -> str | None:
    """In lower case, with no final dot. Other spellings of an address (0x7f.1) are not names."""
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    return name if len(name) <= 253 and _NAME.fullmatch(name) else None


def _unwrapped(address: Address) -> Address:
    if any(address in wrapper for wrapper in _WRAPPERS):
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if address.version == 6 and address not in _PUBLIC_V6:
        return False
    special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


def _is_private(network: Network) -> bool:
    """All through. The widest such network is fc00::/7."""
    return network.prefixlen >= 7 and not (is_public(network[0]) or is_public(network[-1]))


@dataclass(frozen=True)
class _Rule:
    name: str | None  # ".example.org" stands for every name below example.org
    network: Network | None
    ports: tuple[int, ...]


def _parse(entry: str) -> _Rule:
    match = _ENTRY.fullmatch(entry)
    host = (match["v6"] or match["host"]) if match else entry  # a bare IPv6 address has colons
    ports = (int(match["port"]),) if match and match["port"] else WEB_PORTS
    if all(0 < port < 65536 for port in ports):
        if name := as_name(host.removeprefix("*.")):
            return _Rule(f".{name}" if host.startswith("*.") else name, None, ports)
        try:
            return _Rule(None, ipaddress.ip_network(host), ports)
        except ValueError:
            pass
    raise ValueError(
        f"allow_hosts: {entry!r} is not a host. Give 'api.example.com', '*.example.org:443', "
        "'10.1.2.3:8080' or '10.1.0.0/16', with no scheme and no path."
    )


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = tuple(entries)
        self._rules = [_parse(entry) for entry in self.entries]

    @property
    def lists_loopback(self) -> bool:
        ports = {port for rule in self._rules for port in rule.ports}
        return any(self.allows(host, port) for host in ("localhost", "127.0.0.1") for port in ports)

    def _lists(self, address: Address, port: int) -> bool:
        # Whoever writes 0.0.0.0/0 means the internet, and not the host and its neighbours too.
        return any(
            _unwrapped(address) in rule.network
            and (is_public(address) or _is_private(rule.network))
            for rule in self._rules
            if rule.network and port in rule.ports
        )

    def allows(self, host: str, port: int) -> bool:
        """Asked before a name is resolved, as a look-up alone could carry data out."""
        if address := as_address(host):
            return self._lists(address, port)
        name = as_name(host)
        return name is not None and any(
            name.endswith(rule.name) if rule.name.startswith(".") else name == rule.name
            for rule in self._rules
            if rule.name and port in rule.ports
        )

    def allows_address(self, host: str, address: Address, port: int) -> bool:
        """Whether an allowed host may be reached at an address that it resolved to."""
        if as_name(host) == "localhost" and any(address in network for network in _LOOPBACK):
            return True
        return is_public(address) or self._lists(address, port)
