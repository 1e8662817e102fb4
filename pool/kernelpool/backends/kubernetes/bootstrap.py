"""The two small programs that give a pod's PID 1 a stream which the node does not log.

What a container writes to its own stdout goes to the node's logs, even while a client is attached.
An exec's streams do not, but its process is not PID 1, so a cell could kill it. So PID 1 waits, and
an exec passes it the streams. Any Python 3 can parse these.
"""

from __future__ import annotations

import functools
import importlib.resources
import json

#: How long a pod waits for its owner's order; the owner may have died since it made the pod.
WAIT_SECONDS = 120

_RECEIVER = f"""\
import array, json, os, socket
channel = socket.socket(socket.AF_UNIX)
channel.settimeout({WAIT_SECONDS}); channel.bind("\\0kernelpool"); channel.listen(1)
with channel, channel.accept()[0] as caller:
    streams = array.array("i", caller.recvmsg(1, socket.CMSG_LEN(12))[1][0][2])
for number, stream in enumerate(streams): os.dup2(stream, number); os.close(stream)
import signal
signal.signal(signal.SIGALRM, lambda *_: os._exit(0)); signal.alarm({WAIT_SECONDS})
def read(size):
    data = b""
    while len(data) < size: data += os.read(0, size - len(data)) or os._exit(0)
    return data
source, task, arguments = json.loads(read(int.from_bytes(read(4), "big")).decode())
signal.alarm(0)
scope = dict(__name__="inside"); exec(source, scope); scope[task](**arguments)
"""

# It stays, since a runtime may end an exec's streams with its process. Not being dumpable
# (prctl 4) keeps cells out of it, and so out of its streams and its environment.
_SENDER = """\
import ctypes, _signal, _socket as s, sys, time
if ctypes.CDLL(None).prctl(4, 0, 0, 0, 0): sys.exit("prctl failed")
_signal.signal(2, _signal.SIG_IGN)
channel = s.socket(s.AF_UNIX)
while channel.connect_ex("\\0kernelpool"): time.sleep(0.01)
streams = b"".join(n.to_bytes(4, sys.byteorder) for n in range(3))
channel.sendmsg([b"."], [(s.SOL_SOCKET, s.SCM_RIGHTS, streams)]); channel.close()
while True: _signal.pause()
"""

RECEIVER = ("python", "-I", "-S", "-B", "-c", _RECEIVER)
SENDER = ("python", "-I", "-S", "-B", "-c", _SENDER)


@functools.cache
def _source() -> str:
    return (importlib.resources.files(__package__) / "inside.py").read_text("utf-8")


def order(task: str, **arguments: object) -> bytes:
    """The first bytes of a stream: they have PID 1 run a function of inside.py."""
    data = json.dumps([_source(), task, arguments]).encode()
    return len(data).to_bytes(4, "big") + data
