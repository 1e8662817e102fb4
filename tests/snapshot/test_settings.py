"""`env`, `mounts` and `preload` mean the same with a snapshot, or else there is none."""

import dataclasses

import pytest

from kernelpool import BackendError
from kernelpool.backends import Engine
from kernelpool.config import Settings
from kernelpool.snapshot.recipe import NoSnapshot, recipe_for
from kernelpool.spec import Spec
from support.cells import evaluate
from support.copies import IS_COPY

ENGINE = Engine("docker", 2**30, 2, remote=False, image_id="sha256:1")


def recipe(engine=ENGINE, **options):
    settings = Settings(**options)
    spec = Spec((), settings.limits, packages=bool(settings.allow_hosts))
    return recipe_for(settings, spec, engine)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"remote": True}, "another machine"),
        ({"gvisor": True}, "gVisor"),
        ({"image_id": ""}, "folder"),
    ],
)
def test_engine_that_cannot_have_one_says_why(change, reason):
    with pytest.raises(NoSnapshot, match=reason):
        recipe(dataclasses.replace(ENGINE, **change))


def test_only_reviewed_packages_at_the_head_of_preload_are_saved():
    assert recipe(preload=["numpy", "scipy.fft", "mine", "pandas"]).preload == (
        "numpy",
        "scipy.fft",
    )
    assert "seaborn" in recipe().preload
    assert "seaborn" not in recipe(allow_hosts=["example.org"]).preload


def test_env_that_only_resembles_what_c_code_reads_keeps_the_snapshot():
    names = ("LANGCHAIN_API_KEY", "AWS_SECRET_ACCESS_KEY", "PYTHONPATH")
    assert recipe(env=dict.fromkeys(names, "1")) == recipe()
    for name in ("LANG", "LC_ALL", "OPENBLAS_CORETYPE"):
        with pytest.raises(NoSnapshot, match=f"env sets {name},"):
            recipe(env={name: "1"})


def test_another_image_or_preload_is_another_snapshot():
    others = recipe(dataclasses.replace(ENGINE, image_id="sha256:2")), recipe(preload=["numpy"])
    assert recipe().key not in [other.key for other in others]


@pytest.mark.parametrize("value", ["yes", None, 1])
def test_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="'auto', True or False"):
        Settings(snapshot=value)


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("IPYTHONDIR", "/tmp/mine", "get_ipython().ipython_dir"),
        ("TZ", "ABC-3", "import os; os.environ['TZ']"),
    ],
)
def test_env_that_is_read_at_the_start_means_a_normal_start(name, value, code, make_pool):
    pool = make_pool(env={name: value}, warm=0)
    assert pool.stats().snapshot == f"off: env sets {name}, which a kernel reads as it starts"
    with pool.lease() as session:
        assert (evaluate(session, code), evaluate(session, IS_COPY)) == (value, False)


def test_mount_that_shadows_a_loaded_module_is_an_error_if_a_snapshot_is_required(
    make_pool, tmp_path
):
    tmp_path.chmod(0o755)
    make_pool(mounts={tmp_path: "/workspace/json"}, snapshot=True, warm=0)  # it shadows nothing
    with pytest.raises(BackendError, match="the mount at /workspace/traitlets could change"):
        make_pool(mounts={tmp_path: "/workspace/traitlets"}, snapshot=True)


def test_own_module_and_setup_run_in_each_copy_and_see_env(make_pool, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "keys.py").write_text("import os; KEY = os.environ['PREFIX'] + os.urandom(8).hex()")
    pool = make_pool(
        snapshot=True,
        warm=0,
        mounts={tmp_path: "/workspace/mine"},
        preload=["mine.keys"],
        env={"PREFIX": "key-"},
        setup="import sys; key = sys.modules['mine.keys'].KEY",
    )
    with pool.lease() as first, pool.lease() as second:
        keys = {evaluate(session, "key") for session in (first, second)}
        assert evaluate(first, IS_COPY)
    assert [key[:4] for key in keys] == ["key-"] * 2
