"""The embedded backend under systemd and AppArmor: as root, and as a user with no rights."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image
from support.daemons import wait_until
from support.embedded import traces

USER = "tester"

# Says what a first process sees, lets one run out of memory, and leaves another running.
OWNER = """
import asyncio, json, sys
from backends.probe import EVALUATE, ask, python
from kernelpool import Limits
from kernelpool.backends import create_backend
from kernelpool.spec import Spec

LOOK = '''
names = "memory.max memory.swap.max cpu.max pids.max cpu.weight".split()
paths = [f"/sys/fs/cgroup/{name}" for name in names] + ["/proc/self/attr/current"]
[open(path).read().split()[0] for path in paths] + os.listdir("/data")
'''

async def main(runtime):
    backend = create_backend("oci")
    limits = Limits(memory="128m", cpus=0.5, pids=32)
    mounts = {"/srv/data": "/data"}
    engine = await backend.open(Spec(python(EVALUATE), limits, runtime=runtime, mounts=mounts))
    hog, kept = await backend.start(), await backend.start()
    seen = dict(engine.facts, id=kept.id, uid=await ask(kept, "os.getuid()"))
    if runtime != "runsc":
        seen["before"] = await ask(kept, LOOK)
        await kept.promote()
        seen["after"] = await ask(kept, LOOK)
    try:
        await ask(hog, "len(b'x' * 2**28)")
    except EOFError:
        ending = await hog.destroy()
        seen["ending"] = [ending.exit_code, ending.oom]
    print(json.dumps(seen), flush=True)
    await asyncio.Event().wait()

asyncio.run(main(sys.argv[1]))
"""


def shell(command):
    return subprocess.check_output(command, shell=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def _machine():
    """A user, and the image in both caches. To build it under emulation would take an hour."""
    shell(f"useradd --create-home {USER}; mkdir -p /srv/data; touch /srv/data/a.csv")
    with connect() as client:
        tag = ensure_image(client)
        files = client.inspect_image(tag)["GraphDriver"]["Data"]["UpperDir"]
    for name in ("root", USER):
        folder = Path(pwd.getpwnam(name).pw_dir, ".cache/kernelpool/images", tag.replace(":", "@"))
        shell(f"runuser -u {name} -- mkdir -p -m 755 {folder}; chmod 700 {folder.parent}")
        shell(f"mount --bind {files} {folder}")


def as_user(name, *command):
    """Keywords for subprocess. Like `su`, this sets up no login session, nor its environment."""
    user = pwd.getpwnam(name)
    env = {"HOME": user.pw_dir, "PATH": os.environ["PATH"], "PYTHONPATH": "tests"}
    identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    return {"args": command, "env": env, "text": True, **identity}


def kernelpool(*arguments):
    command = as_user(USER, sys.executable, "-m", "kernelpool", *arguments)
    return subprocess.run(**command, capture_output=True)


@pytest.fixture
def user_manager():
    """Starts the user's systemd, which is given these controllers."""
    unit = f"user@{pwd.getpwnam(USER).pw_uid}.service"
    settings = Path(f"/run/systemd/system/{unit}.d")

    def start(controllers):
        settings.mkdir(exist_ok=True)
        (settings / "test.conf").write_text(f"[Service]\nDelegate=\nDelegate={controllers}\n")
        shell(f"systemctl daemon-reload; systemctl start {unit}")

    yield start
    shell(f"systemctl stop {unit}")


def test_user_with_no_session_is_refused_with_the_fix():
    done = kernelpool("run", "--backend", "oci", "-c", "1")
    assert "cannot apply these restrictions: cpu, memory, processes, swap" in done.stderr
    assert "enable-linger" in done.stderr


def test_user_who_lacks_one_controller_is_told_to_delegate_it(user_manager):
    user_manager("memory pids")
    done = kernelpool("run", "--backend", "oci", "-c", "1")
    assert "cannot apply these restrictions: cpu." in done.stderr
    assert "Delegate=cpu memory pids" in done.stderr


def test_auto_does_not_pass_over_a_docker_that_refuses_the_user():
    done = kernelpool("run", "-c", "1")
    assert "No permission to use Docker's socket" in done.stderr
    assert "backend='oci'" in done.stderr


@pytest.mark.parametrize(("name", "runtime"), [(USER, "runc"), ("root", "runc"), ("root", "runsc")])
def test_limits_hold_and_nothing_outlives_the_owner(request, user_manager, name, runtime):
    if runtime == "runsc":
        request.getfixturevalue("gvisor")
    user_manager("cpu memory pids")
    command = as_user(name, sys.executable, "-c", OWNER, runtime)
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as owner:
        try:
            seen = json.loads(owner.stdout.readline())
            assert traces(seen["id"])
        finally:
            owner.kill()
    wait_until(lambda: not traces(seen["id"]), "the sandbox to follow its owner", 120)
    assert (seen["cgroup"], seen["uid"], seen["ending"]) == ("v2", 10001, [137, True])
    assert seen["user namespace"] == ("none" if name == "root" else "rootless")
    if runtime == "runc":
        assert int(seen["after"].pop(4)) > int(seen["before"].pop(4))
        expected = [str(128 * 2**20), "0", "50000", "32", "kernelpool", "a.csv"]
        assert seen["before"] == seen["after"] == expected


def test_every_restriction_holds_for_a_user(user_manager):
    user_manager("cpu memory pids")
    limits = ("--memory", "256m", "--cpus", "0.5", "--pids", "32")
    done = kernelpool("verify", "--backend", "oci", "--preload", "none", "--json", *limits)
    assert done.returncode == 0, done.stdout + done.stderr
    host = json.loads(done.stdout)["host"]
    assert (host["user namespace"], host["apparmor"]) == ("rootless", "kernelpool (enforce)")


def test_privileged_container_is_told_to_make_room_and_then_works():
    # As Docker makes one: no systemd, and a cgroup namespace whose top holds its processes.
    script = """
umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /run
refusal=$(python -m kernelpool run --backend oci -c 1 2>&1)
fix=${refusal#*top cgroup (}
[ "$fix" != "$refusal" ] || { echo "$refusal" >&2; exit 1; }
eval "${fix%%)*}"
exec python -c "$0" runc
"""
    container = ("systemd-run", "--quiet", "--scope", "-p", "Delegate=yes", "unshare", "-Cm")
    command = as_user("root", *container, "bash", "-c", script, OWNER)
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as owner:
        try:
            seen = json.loads(owner.stdout.readline())
        finally:
            owner.kill()
    assert seen["before"][:4] == [str(128 * 2**20), "0", "50000", "32"]
    assert seen["ending"] == [137, True]
