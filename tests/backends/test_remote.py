"""A Docker engine over TCP, where a lost owner may never show as the end of input."""

from __future__ import annotations

import os
import signal
import subprocess
import sys

from support.daemons import Daemon, wait_until

# A sandbox waits for six heartbeats, so here for 6 s.
OWNER = """
import sys
from kernelpool import Pool
from kernelpool.kernel import connection, launch

launch.HEARTBEAT_SECONDS, connection.HEARTBEAT_SECONDS = 1, 0.2
with Pool(warm=0, preload=(), timeout=120) as pool, pool.lease() as session:
    print(session.run("import time; time.sleep(7); x = 1").status, flush=True)
    sys.stdin.readline()
    session.run("1")
    print(session.run("'x' in globals()").value, flush=True)
"""


def test_silent_link_ends_the_sandbox_and_a_live_one_does_not():
    with Daemon(tcp=True) as daemon:
        daemon.load_default_image()
        with subprocess.Popen(
            [sys.executable, "-c", OWNER],
            env=os.environ | daemon.environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as owner:
            try:
                assert owner.stdout.readline() == b"ok\n"
                assert len(daemon.containers()) == 1
                # Its connections stay open and say nothing, as when a cable is pulled.
                owner.send_signal(signal.SIGSTOP)
                wait_until(lambda: not daemon.containers(), "the sandbox to give up its owner")
                owner.send_signal(signal.SIGCONT)
                assert owner.communicate(b"\n", timeout=120)[0] == b"False\n"
            finally:
                owner.kill()
