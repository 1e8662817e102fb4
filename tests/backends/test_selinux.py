"""With real labels on real files, but no policy: the engine and the host only claim to have one."""

import os

import pytest

from kernelpool.backends.docker import selinux
from kernelpool.backends.docker.api import Api
from kernelpool.spec import SNAPSHOT
from support.needs import need_root

LABEL = "security.selinux"


@pytest.fixture
def enforce(monkeypatch, tmp_path):
    need_root()
    get = Api.get

    async def altered(api, path):
        found = await get(api, path)
        if path == "/info":
            found["SecurityOptions"].append("name=selinux")
        return found

    monkeypatch.setattr(Api, "get", altered)
    monkeypatch.setattr(selinux, "_ENFORCE", tmp_path / "enforce")
    return (tmp_path / "enforce").write_text


@pytest.mark.parametrize(
    ("mode", "kind", "warns"),
    [("1", "user_home_t", True), ("1", "container_file_t", False), ("0", "user_home_t", False)],
)
async def test_folder_is_never_relabelled_and_one_that_cells_cannot_read_gets_the_fix(
    open_backend, enforce, tmp_path, caplog, mode, kind, warns
):
    enforce(mode)
    (folder := tmp_path / "my data").mkdir()
    os.setxattr(folder, LABEL, label := f"unconfined_u:object_r:{kind}:s0\0".encode())
    await (await open_backend(mounts={str(folder): "/data"})).start()
    assert (f"chcon -R -t container_ro_file_t '{folder}'" in caplog.text) == warns
    assert os.getxattr(folder, LABEL) == label


async def test_snapshot_is_labelled_for_every_sandbox_to_read(open_backend, enforce, tmp_path):
    enforce("1")
    (file := tmp_path / "snapshot").touch()
    await (await open_backend(mounts={str(file): SNAPSHOT})).start()
    assert os.getxattr(file, LABEL) == b"system_u:object_r:container_file_t:s0\0"
