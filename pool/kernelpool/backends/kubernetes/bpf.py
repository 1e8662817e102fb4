"""Compiles the seccomp allowlist to a filter that a process installs on itself.

A pod can name only a profile that someone has put on every node. This needs nothing there, and it
goes on top of the runtime's default profile.
"""

from __future__ import annotations

import functools
import json
import struct
from pathlib import Path
from typing import Any

from ..profiles import seccomp_profile

#: Each call's number on these, in this order; null where the processor lacks the call.
NUMBERS_FILE = Path(__file__).with_name("syscalls.json")
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_EPERM, _ENETUNREACH = 1, 101  # Linux's numbers, which are not every host's
_IP_FAMILIES = (2, 10)
_WORD = 0xFFFFFFFF

Instruction = tuple[int, int, int, int]  # operation, steps if true, steps if false, operand

# A pod has an interface, which a container with no network lacks. The error is the one that the
# latter would give, so a cell is told the same.
_NO_IP = [
    {
        "action": "SCMP_ACT_ERRNO",
        "errnoRet": _ENETUNREACH,
        "names": ["socket"],
        "args": [{"index": 0, "op": "SCMP_CMP_EQ", "value": family}],
    }
    for family in _IP_FAMILIES
]


@functools.cache
def filters(*, ip_sockets: bool) -> dict[str, str]:
    """The filter in hexadecimal, by the name that uname gives the processor."""
    rules = ([] if ip_sockets else _NO_IP) + json.loads(seccomp_profile())["syscalls"]
    numbers = json.loads(NUMBERS_FILE.read_bytes())
    found = {}
    for column, (machine, architecture) in enumerate(_ARCHITECTURES.items()):
        program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture)]
        program += [(_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, _NUMBER)]
        for rule in rules:
            body = _body(rule)
            for name in rule["names"]:
                if (number := numbers[name][column]) is not None:
                    program += [(_IF_EQUAL, 0, len(body), number), *body]
        program.append((_RETURN, 0, 0, _ERRNO | _EPERM))
        found[machine] = b"".join(struct.pack("<HBBI", *step) for step in program).hex()
    return found


def _body(rule: dict[str, Any]) -> list[Instruction]:
    """Returns the rule's verdict if the arguments match; else goes on, with the number loaded."""
    actions = {"SCMP_ACT_ALLOW": _ALLOW, "SCMP_ACT_ERRNO": _ERRNO | rule.get("errnoRet", _EPERM)}
    body = [(_RETURN, 0, 0, actions[rule["action"]])]
    for argument in rule.get("args", ()):
        mask, value = {
            "SCMP_CMP_EQ": (2**64 - 1, argument["value"]),
            "SCMP_CMP_MASKED_EQ": (argument["value"], argument.get("valueTwo", 0)),
        }[argument["op"]]
        for half in (0, 1):
            body[:0] = [
                (_LOAD, 0, 0, _ARGUMENTS + 8 * argument["index"] + 4 * half),
                (_AND, 0, 0, mask >> 32 * half & _WORD),
                (_IF_EQUAL, 0, len(body), value >> 32 * half & _WORD),
            ]
    return [*body, (_LOAD, 0, 0, _NUMBER)] if rule.get("args") else body
