from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import Any

import pytest

from kernelpool.mounts import check_mounts


@pytest.fixture
def home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    home = tmp_path / "people" / "me"
    for folder in (".ssh/keys", "data/.cache", "other"):
        (home / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    return home


def test_paths_come_back_in_normal_form(home: Path) -> None:
    (home / "link").symlink_to("other")
    given = {"~/data": "//data/", Path("link"): "/workspace/x/../in", "data/.cache": "/tmp/c"}
    assert check_mounts(given) == {
        f"{home}/data": "/data",
        f"{home}/other": "/workspace/in",
        f"{home}/data/.cache": "/tmp/c",
    }


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("~", "home folder"),
        ("..", "home folder"),
        ("/", "home folder"),
        ("data/..", "home folder"),
        (".ssh", "dot-folders"),
        (".ssh/keys", "dot-folders"),
        ("/proc", "host's system"),
        ("/proc/self", "host's system"),
        ("/sys/fs", "host's system"),
        ("/dev/shm", "host's system"),
        ("/run", "host's system"),
        ("/var", "host's system"),
        ("/etc", "host's system"),
        ("absent", "no such folder"),
        (__file__, "not a folder"),
    ],
)
def test_forbidden_source_is_refused_also_through_a_link(
    home: Path, source: str, reason: str
) -> None:
    (home / "link").symlink_to(os.path.expanduser(source))
    for given in (source, "link"):
        with pytest.raises(ValueError, match=reason):
            check_mounts({given: "/data"})


def test_socket_or_fifo_at_any_depth_is_refused(home: Path) -> None:
    os.mkfifo("other/pipe")
    with pytest.raises(ValueError, match=r"FIFO .*other/pipe"):
        check_mounts({"other": "/data"})
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("data/.cache/agent")
    with pytest.raises(ValueError, match=r"socket .*agent"):
        check_mounts({"data": "/data"})


def test_folder_closed_to_others_gets_a_warning(
    home: Path, caplog: pytest.LogCaptureFixture
) -> None:
    (home / "data").chmod(0o755)
    (home / "other").chmod(0o700)
    check_mounts({"data": "/a", "other": "/b"})
    [warning] = caplog.messages
    assert f"unable to read {home}/other" in warning


def test_links_inside_are_not_followed(home: Path) -> None:
    os.mkfifo("other/pipe")
    (home / "data/out").symlink_to(home / "other")
    assert check_mounts({"data": "/data"}) == {f"{home}/data": "/data"}


@pytest.mark.parametrize(
    "target",
    ["data", "/", "//", "/proc", "/sys/fs", "/dev/shm", "/tmp/", "/workspace", "/a/../workspace"],
)
def test_forbidden_target_is_refused(home: Path, target: str) -> None:
    with pytest.raises(ValueError, match="Cannot mount at"):
        check_mounts({"data": target})


@pytest.mark.parametrize(
    "mounts",
    [
        ["data:/data"],
        {"": "/data"},
        {3: "/data"},
        {"data": None},
        {"data": "/a\0"},
        {"data": "/a", "./data": "/b"},
        {"data": "/a", "other": "/a"},
        {"data": "/a/b", "other": "/a"},
    ],
)
def test_malformed_mounts_are_refused(home: Path, mounts: Any) -> None:
    with pytest.raises(ValueError, match=r"^mounts"):
        check_mounts(mounts)
