"""Under gVisor an OOM ends the supervisor too, so on cgroup v2 the engine must tell the cause."""

import subprocess

from kernelpool.backends.docker import connect
from support.daemons import wait_until


def test_oom_under_gvisor_is_told_as_one(gvisor, make_pool):
    # As docs/reference/security.md tells users to.
    subprocess.run(["runsc", "install", "--", "--network=none"], check=True)
    subprocess.run(["systemctl", "reload", "docker"], check=True)
    with connect() as client:
        wait_until(lambda: "runsc" in client.info()["Runtimes"], "Docker to know runsc")
    result = make_pool(runtime="runsc", warm=1).run("x = b'x' * 2**29")
    assert (result.status, result.exit_code) == ("oom", 137), result
    assert "went over the 256 MiB limit" in result.notice
