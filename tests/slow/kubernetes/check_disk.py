"""Workspaces on disk. The contract suite has the emptyDir's cap."""

import contextlib
import os

import pytest
from slow.kubernetes.cluster import FOLDER, get, kubectl

from kernelpool import BackendError, Limits
from support.cells import evaluate
from support.disks import Disk
from support.waiting import eventually

LIMITS = Limits(memory="256m", disk="32m")


@contextlib.contextmanager
def storage_class(name, size):
    """The cluster has no provisioner, so this makes a few volumes ahead, each for one claim."""
    with contextlib.ExitStack() as stack:
        for number in range(4):
            disk = stack.enter_context(Disk(FOLDER / f"{name}-{number}", size))
            os.chown(disk.path, 10001, 10001)
            spec = {
                "storageClassName": name,
                "capacity": {"storage": "32Mi"},
                "accessModes": ["ReadWriteOnce"],
                "hostPath": {"path": str(disk.path)},
            }
            volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec}
            kubectl("apply", "-f", "-", send=volume | {"metadata": {"name": disk.path.name}})
        yield name


def test_files_of_an_empty_dir_are_copied_to_the_next_pod(make_pool):
    session = make_pool(limits=LIMITS).lease()
    assert session.run("open('a', 'w').write('a'); import os; os._exit(1)").workspace == "kept"
    assert "a" in [file.path for file in session.files.list()]


def test_claim_outlives_its_pod_and_not_its_lease(make_pool):
    with storage_class("exact", "32m") as name:
        session = make_pool(limits=LIMITS, storage_class=name).lease()
        inode = evaluate(session, "import os; open('a', 'w').write('a'); os.stat('a').st_ino")
        kubectl("delete", "pod", session.sandbox_id)
        eventually(lambda: session.run("1").ok)
        assert evaluate(session, "import os; os.stat('a').st_ino") == inode
        assert "32 MiB" in session.run("open('b', 'wb').write(bytes(2**26))").notice
        session.close()
        eventually(lambda: not get("persistentvolumeclaims")["items"])


def test_class_that_enforces_no_size_is_refused(make_pool):
    with storage_class("loose", "1g") as name, pytest.raises(BackendError, match="enforces sizes"):
        make_pool(limits=LIMITS, storage_class=name)
