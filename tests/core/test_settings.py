"""Bad settings get one prompt line that names the cause, and leave no container."""

import math
import subprocess
import sys

import pytest

from kernelpool import AsyncPool, BackendError, Limits, Pool, Profile
from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image
from support.cells import evaluate

MIB = 2**20


def one_line(caught):
    return "\n" not in str(caught.value) and len(str(caught.value)) < 600


@pytest.mark.parametrize("size", [512 * MIB, "536870912", "512m", "512 MB", "512MiB", " 0.5 g "])
def test_sizes_are_read_as_people_type_them(size):
    assert Limits(memory=size).memory == 512 * MIB


def test_workspace_on_disk_is_outside_the_memory_limit():
    limits = Limits("512m", workspace="1m", disk="10g")
    assert limits.workspace == limits.disk == 10 * 2**30
    assert Limits(**vars(limits)) == limits


def test_default_limits():
    sizes = {"workspace": "256m", "tmp": "128m", "output": "1m", "rich_output": "16m"}
    assert Limits() == Limits("1g", cpus=1.0, pids=128, open_files=256, **sizes)
    assert (Limits(memory="2g").workspace, Limits(memory="2g").tmp) == (512 * MIB, 256 * MIB)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("memory", size) for size in (512, "lots", "", "-1g", "1,5g", None, True, math.inf)),
        *(("cpus", count) for count in (0, -1, "2", math.nan)),
        *(("pids", count) for count in (0, -1, 64.5)),
        ("open_files", 3),
        ("workspace", "1g"),
        ("tmp", 0),
        *(("disk", size) for size in (0, 10, "lots", True, "-1g", "9000t")),
        ("output", 0),
        ("rich_output", "1t"),
    ],
)
def test_nonsensical_limit_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        Limits(**{name: value})
    assert one_line(caught)


@pytest.mark.parametrize("kind", [Pool, AsyncPool])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("warm", -1),
        ("warm", True),
        ("max_sessions", 0),
        ("max_waiting", 1.5),
        ("lease_timeout", -1),
        *(("timeout", seconds) for seconds in (0, None, "30", math.nan, math.inf)),
        ("on_timeout", "restart"),
        ("idle_timeout", 0),
        ("max_lifetime", -5),
        ("limits", {"memory": "1g"}),
        ("image", ""),
        ("backend", "lxc"),
        ("runtime", 5),
        ("preload", "pandas"),
        ("preload", ["os; print(1)"]),
        ("setup", ["import os"]),
        ("env", ["A=1"]),
        ("env", {"A=B": "1"}),
        ("env", {"A": 1}),
        ("env", {"A": "x" * 2**17}),
        ("mounts", {"~": "/data"}),
        ("waive", "seccomp"),
        ("waive", ["capabilities"]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_setting_is_refused_by_name_before_anything_starts(kind, name, value):
    with pytest.raises(ValueError, match=name.removesuffix("s")) as caught:
        kind(**{name: value})
    assert one_line(caught)


def test_arguments_are_by_keyword_and_must_be_known():
    with pytest.raises(TypeError):
        Pool(2)
    with pytest.raises(TypeError, match="memory"):
        Pool(memory="1g")


def test_refusal_does_not_repeat_a_secret():
    with pytest.raises(ValueError, match="TOKEN") as caught:
        Pool(env={"TOKEN": "s3cret\0"})
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"setup": "print('noise')\n{}['gone']"}, "setup.*KeyError: 'gone'"),
        ({"setup": "def broken(", "warm": 0}, "setup.*SyntaxError"),
        ({"setup": "import os; os.abort()"}, "setup.*ended the kernel"),
        ({"setup": "b'x' * 2**30"}, "setup.*512 MiB"),
        ({"preload": ["not_a_package"]}, "preload.*not_a_package.*--with"),
        ({"runtime": "no-such-runtime"}, "no-such-runtime"),
    ],
)
def test_pool_that_cannot_start_a_sandbox_says_why(containers, make_pool, options, words):
    with pytest.raises(BackendError, match=words) as caught:
        make_pool(**options)
    assert one_line(caught)
    assert containers() == set()


@pytest.fixture
def image_without_ipykernel():
    code = "import ipykernel, shutil; shutil.rmtree(ipykernel.__path__[0])"
    with connect() as client:
        command = ["python", "-B", "-c", code]
        editor = client.create_container(
            ensure_image(client), command, user="0", network_disabled=True
        )
        try:
            client.start(editor)
            assert client.wait(editor)["StatusCode"] == 0
            image = client.commit(editor)["Id"]
        finally:
            client.remove_container(editor, force=True)
        yield image
        client.remove_image(image, noprune=True)


def test_image_without_ipykernel_is_named(image_without_ipykernel, containers, make_pool):
    with pytest.raises(BackendError, match=r"no ipykernel.*image build --base") as caught:
        make_pool(image=image_without_ipykernel)
    assert one_line(caught)
    with pytest.raises(BackendError, match=r"In the profile 'bare': .*no ipykernel"):
        make_pool(profiles={"bare": Profile(image=image_without_ipykernel)})
    assert containers() == set()


def test_missing_engine_is_named(make_pool, monkeypatch, tmp_path):
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with pytest.raises(BackendError, match=r"absent\.sock") as caught:
        make_pool()
    assert one_line(caught)


def test_image_preload_setup_env_and_mounts_shape_the_sandbox(make_pool, tmp_path):
    (data := tmp_path / "data").mkdir(mode=0o755)
    (data / "in.txt").write_text("mounted")
    with connect() as client:
        image = ensure_image(client)
    setup = "import os; print('noise'); who = os.environ['WHO']; open('seed', 'w').close()"
    pool = make_pool(
        image=image,
        runtime="runc",
        waive=["swap"],
        preload=["wave"],
        setup=setup,
        env={"WHO": "é 'x'\n"},
        mounts={data: "/data"},
    )
    session = pool.lease()
    result = session.run("import sys; 'wave' in sys.modules, 'wave' in globals(), who")
    assert result.value == repr((True, False, "é 'x'\n"))
    assert (result.stdout, result.files) == ("", [])
    assert evaluate(session, "os.listdir(), open('/data/in.txt').read()") == (["seed"], "mounted")
    assert "read-only" in session.run("open('/data/in.txt', 'w')").notice


def test_importing_the_package_loads_no_extra():
    code = "import sys, kernelpool; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "kernelpool" in loaded
    assert not {"fastapi", "uvicorn", "httpx", "mcp", "kubernetes_asyncio"} & set(loaded)


def test_a_limit_given_to_the_pool_is_sent_to_limits():
    with pytest.raises(TypeError, match=r"limits=Limits\(memory="):
        Pool(memory="1g")
