"""Profiles, and a lease's own env and metadata, on real sandboxes: locally and over HTTP."""

import logging

import pytest

from kernelpool import BackendError, Limits, Pool, PoolBusy, Profile, connect
from kernelpool.arguments import LeaseArguments
from kernelpool.errors import ProfileNotAllowed
from kernelpool.pool import Group, LocalPool
from support.containers import watching
from support.server import Server

SMALL = Limits(memory="160m", workspace="2m")
LARGE = Limits(memory="512m", workspace="32m")
HOG = "len(b'x' * 250 * 2**20)"
SECRET, LABEL = "s3cret-value", "private-label"
HAS_SECRET = "import os; len(os.environ.get('KEY', ''))"


@pytest.fixture(scope="module")
def options(pool_options, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    data.chmod(0o755)
    (data / "note").write_text("mounted")
    large = Profile(limits=LARGE, setup="kind = 'large'", mounts={data: "/data"}, timeout=45)
    return pool_options | {"limits": SMALL, "env": {"POOL": "1"}, "profiles": {"large": large}}


@pytest.fixture(scope="module", params=["local", "http"])
def pool(request, options):
    if request.param == "local":
        with Pool(**options) as pool:
            yield pool
    else:
        with Server(**options) as server, connect(server.url, token=server.token) as pool:
            yield pool


def test_each_profile_has_its_own_limits_setup_and_mounts(pool):
    with pool.lease() as small, pool.lease(profile="large") as large:
        assert (small.profile, large.profile) == ("default", "large")
        look = "import os; globals().get('kind'), os.path.exists('/data/note'), os.environ['POOL']"
        assert [s.run(look).value for s in (small, large)] == [
            "(None, False, '1')",
            "('large', True, '1')",
        ]
        assert [s.run(HOG).status for s in (small, large)] == ["oom", "ok"]
        large.files.write("big", bytes(8 * 2**20))  # more than the default profile's workspace
        profiles = pool.stats().profiles
        assert [(p.leased, p.memory_limit) for p in profiles.values()] == [
            (1, SMALL.memory),
            (1, LARGE.memory),
        ]
    assert "45 s a call, 512 MiB of memory" in pool.describe(profile="large")
    assert "160 MiB of memory" in pool.describe()


def test_env_and_metadata_last_through_a_replacement_and_reach_no_other_lease(
    pool, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    with pool.lease(profile="large", env={"KEY": SECRET}, metadata={"user": LABEL}) as session:
        assert session.metadata == {"user": LABEL}
        assert session.run("import os; os._exit(1)").status == "crashed"
        assert session.run(HAS_SECRET).value == str(len(SECRET))
        assert session.run(f"!test ${{{{#KEY}}}} = {len(SECRET)} && echo child").stdout == "child\n"
        assert session.exec("echo ${#KEY}").stdout == f"{len(SECRET)}\n"
        assert session.context().run(HAS_SECRET).value == str(len(SECRET))
        session.run("os.environ['OWN'] = 'set by a cell'; held = os.environ")
        (checkpoint := session.checkpoint()).save(tmp_path / "saved")
        with session.fork() as fork:
            assert (fork.profile, fork.metadata) == ("large", {})
            assert fork.run("held.get('KEY'), held['OWN']").value == "(None, 'set by a cell')"
    with pool.lease(restore=checkpoint, profile="large", env={"KEY": "new"}) as restored:
        assert restored.run("held['KEY'], kind").value == "('new', 'large')"
    saved = (tmp_path / "saved").read_bytes()
    assert b"set by a cell" in saved
    assert [text for text in (SECRET, LABEL) if text in caplog.text or text.encode() in saved] == []


def test_key_keeps_what_it_was_leased_with_and_refuses_anything_else(pool):
    given = {"profile": "large", "env": {"KEY": SECRET}, "metadata": {"user": LABEL}}
    session = pool.lease("chat", **given)
    assert pool.lease("chat") is pool.lease("chat", **given) is session
    for other, message in [
        ({"profile": "default"}, "the profile 'large', not 'default'"),
        ({"env": {"KEY": "other"}}, "other env. Leave env out"),
        ({"metadata": {}}, "other metadata"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            pool.lease("chat", **other)
        assert SECRET not in str(caught.value)
    session.close()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"profile": "huge"}, "no profile 'huge'. The profiles are: default, large."),
        ({"profile": ""}, "A profile's name"),
        ({"profile": Profile()}, "A profile's name"),
        ({"env": {"A=B": "c"}}, "not an environment variable's name"),
        ({"env": {"A": 1}}, "must be text"),
        ({"metadata": {"a": 1}}, "map text to text"),
        ({"metadata": {"a": "x" * 2**19}}, "larger than 256 KiB"),
    ],
)
def test_bad_argument_costs_no_lease(pool, given, message):
    before = pool.stats().leases
    with pytest.raises(ValueError, match=message):
        pool.lease(**given)
    assert pool.stats().leases == before


def test_session_keeps_it_all_over_a_restart_and_outlasts_its_profile(options, tmp_path):
    options = options | {"store": tmp_path / "store"}
    with Pool(**options) as pool:
        session = pool.lease("a", profile="large", env={"KEY": SECRET}, metadata={"user": LABEL})
        session.run("x = 7; open('f', 'w').write('kept')")
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    (holder,) = [path for path in files if SECRET.encode() in path.read_bytes()]
    assert (holder.name, holder.stat().st_mode & 0o777) == ("manifest", 0o600)

    with Pool(**options | {"profiles": None}) as pool:
        (session,) = pool.sessions(asleep=True)
        assert (session.profile, session.metadata) == ("large", {"user": LABEL})
        for wake in (lambda: session.run("x"), lambda: pool.lease("a")):
            with pytest.raises(ValueError, match="'large', which the pool no longer has"):
                wake()
        assert session.files.read("f") == b"kept"

    with Pool(**options) as pool:
        with pytest.raises(ValueError, match="the profile 'large', not 'default'"):
            pool.lease("a", profile="default")
        result = pool.lease("a").run(f"import os; x, len(os.environ['KEY']), {HOG} > 0")
        assert result.value == f"(7, {len(SECRET)}, True)"


async def test_waking_and_forking_count_against_the_tenant(options, tmp_path):
    acme, other = Group("acme", max_sessions=1), Group("other")
    pool = LocalPool(**options | {"store": tmp_path, "lease_timeout": 60})
    pool.set_groups([acme, other], lambda key: acme if key.startswith("acme/") else other)
    try:
        bystander = await pool.lease("other/a")
        first = await pool.lease("acme/a", arguments=LeaseArguments("large"))
        second = await first.fork("acme/b")
        assert [s.lifecycle.asleep for s in (bystander, first, second)] == [False, True, False]
        await first.kernel()
        assert [s.lifecycle.asleep for s in (bystander, first, second)] == [False, False, True]
        acme.profiles = ()
        with pytest.raises(ProfileNotAllowed):
            await second.kernel()
        assert (acme.leased, acme.memory, other.leased) == (1, LARGE.memory, 1)
    finally:
        await pool.close()


def test_refusal_for_memory_is_the_same_over_http(options):
    limited = options | {"max_memory": "600m", "lease_timeout": 0}
    with Server(**limited) as server, connect(server.url, token=server.token) as pool, pool.lease():
        with pytest.raises(PoolBusy) as caught:
            pool.lease(profile="large")
        assert caught.value.limit == "memory"
        for field in ({"image": "evil"}, {"mounts": {"/": "/host"}}, {"limits": {}}):
            assert server.http.post("/v1/sessions", json=field).status_code == 422
        assert server.http.post("/v1/restore?fields_size=2", content=b"[]").status_code == 400


def test_profile_that_can_have_no_snapshot_costs_the_others_none(make_pool):
    pool = make_pool(profiles={"oslo": Profile(env={"TZ": "Europe/Oslo"})})
    profiles = pool.stats().profiles
    if "x86_64" in profiles["default"].snapshot:
        pytest.skip("this machine has no snapshots")
    assert profiles["default"].snapshot == "on"
    assert profiles["oslo"].snapshot.startswith("off: env sets TZ")


def test_profile_that_cannot_start_is_named_and_leaves_nothing(options):
    with (
        watching() as containers,
        pytest.raises(BackendError, match=r"In the profile 'bad': The setup code failed"),
    ):
        Pool(**options | {"profiles": {"bad": Profile(setup="1 / 0")}})
    assert containers() == set()
