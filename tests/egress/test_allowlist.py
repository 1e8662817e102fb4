"""The address rules. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from kernelpool import AsyncPool
from kernelpool.allowlist import Allowlist

NAMES = Allowlist(["API.example.com.", "*.example.org:8443", "bücher.example"])

PRIVATE = """
127.0.0.1 127.8.8.8 0.0.0.0 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.0.9 100.64.0.1
192.0.0.9 192.0.2.1 198.18.0.1 168.63.129.16 224.0.0.1 240.0.0.1 255.255.255.255
:: ::1 fe80::1 fe80::1%eth0 fc00::1 fd12::1 fec0::1 ff02::1 2001:db8::1 2001::1
::ffff:127.0.0.1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::
"""
PUBLIC = "11.0.0.1 172.32.0.1 100.128.0.1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1"


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("api.example.com", 80, True),
        ("Api.Example.COM.", 443, True),
        ("api.example.com", 22, False),
        ("example.com", 443, False),
        ("v2.api.example.com", 443, False),
        ("api.example.com.evil.test", 443, False),
        ("a.example.org", 8443, True),
        ("a.b.example.org", 8443, True),
        ("a.example.org", 443, False),
        ("example.org", 8443, False),
        (".example.org", 8443, False),
        ("notexample.org", 8443, False),
        ("evil.test/.example.org", 8443, False),
        ("evil.test\0.example.org", 8443, False),
        ("evil.test\n.example.org", 8443, False),
        ("xn--bcher-kva.example", 443, True),
        ("11.0.0.1", 443, False),
        ("", 443, False),
    ],
)
def test_names_match_whole_labels_and_their_ports(host, port, allowed):
    assert NAMES.allows(host, port) is allowed


@pytest.mark.parametrize("address", PRIVATE.split())
def test_private_address_is_refused_behind_a_name_and_a_catch_all(address):
    assert not NAMES.allows_address("api.example.com", ip_address(address), 443)
    assert not Allowlist(["0.0.0.0/0", "0.0.0.0/1", "172.0.0.0/8", "::/0"]).allows(address, 443)


@pytest.mark.parametrize("address", PUBLIC.split())
def test_public_address_is_allowed_behind_a_name_and_a_catch_all(address):
    assert NAMES.allows_address("api.example.com", ip_address(address), 443)
    assert Allowlist(["0.0.0.0/0", "::/0"]).allows(address, 443)


@pytest.mark.parametrize(
    ("entry", "address", "port", "allowed"),
    [
        ("10.1.2.3", "10.1.2.3", 443, True),
        ("10.1.2.3", "10.1.2.4", 443, False),
        ("10.1.2.3:8080", "::ffff:10.1.2.3", 8080, True),
        ("10.1.2.3:8080", "10.1.2.3", 80, False),
        ("10.0.0.0/8:5000", "10.200.0.1", 5000, True),
        ("fc00::/7", "fd12::1", 443, True),
        ("[::1]:8080", "::1", 8080, True),
        ("[::1]:8080", "127.0.0.1", 8080, False),
    ],
)
def test_private_address_is_allowed_when_it_is_listed(entry, address, port, allowed):
    rules = Allowlist([entry, f"db.example.com:{port}"])
    assert rules.allows(address, port) is allowed
    assert rules.allows_address("db.example.com", ip_address(address), port) is allowed


def test_localhost_lists_loopback_for_that_name_only():
    rules = Allowlist(["localhost:8080", "api.example.com:8080"])
    assert rules.lists_loopback and not NAMES.lists_loopback
    assert rules.allows_address("localhost", ip_address("::1"), 8080)
    assert not rules.allows_address("localhost", ip_address("10.0.0.1"), 8080)
    assert not rules.allows_address("api.example.com", ip_address("127.0.0.1"), 8080)


@pytest.mark.parametrize("host", ["2130706433", "0x7f000001", "0x7f.1", "0177.0.0.1", "127.1"])
def test_other_spellings_of_an_address_match_nothing(host):
    assert not Allowlist(["127.0.0.1"]).allows(host, 80)
    with pytest.raises(ValueError, match="is not a host"):
        Allowlist([host])


@pytest.mark.parametrize(
    "entry",
    ["", "*", "*.", "https://a.test", "a.test/v1", "a.test:0", "a.test:65536", "a*.test", "a b"],
)
def test_bad_entry_is_refused_with_examples(entry):
    with pytest.raises(ValueError, match=r"allow_hosts: .* Give 'api\.example\.com'"):
        AsyncPool(allow_hosts=[entry])


def test_one_host_is_not_taken_for_a_list_of_letters():
    with pytest.raises(ValueError, match="must be a list"):
        AsyncPool(allow_hosts="localhost")
