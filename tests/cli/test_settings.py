"""How a command gets its settings, through a command that only records them."""

import inspect
import re
from pathlib import Path

import pytest
import typer

from kernelpool import AsyncPool, Limits, Pool, Profile
from kernelpool.cli import parsers, settings
from kernelpool.cli.settings import POOL_SETTINGS, CommandSettings, Setting, takes_settings
from kernelpool.config import LEASES, Settings


@pytest.fixture
def choose(cli, monkeypatch):
    monkeypatch.setattr(settings, "_known", set(settings._known))

    def choose(*flags, toml=None, without=(), **variables):
        app, seen = typer.Typer(), []
        own = [Setting("level", parsers.INTEGER, "", default=8), Setting("lit", parsers.SWITCH, "")]

        @app.command()
        @takes_settings(without=without, own=own)
        def record(settings: CommandSettings):
            seen.append(settings)

        if toml is not None:
            Path("conf").mkdir(exist_ok=True)
            Path("conf/k.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
            flags = ("--config", "conf/k.toml", *flags)
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"KERNELPOOL_{name}", value)
            typer.main.get_command(app).main(list(flags), standalone_mode=False)
        return seen[0]

    return choose


def test_every_argument_of_pool_and_limits_is_a_setting_and_is_documented():
    names = {setting.name for setting in POOL_SETTINGS}
    arguments = {*inspect.signature(Settings).parameters, *inspect.signature(Limits).parameters}
    assert names == arguments - {"limits"}
    manual = Path(__file__).parents[2].joinpath("docs/reference/settings.md").read_text()
    assert names - set(re.findall(r"`(\w+)`", manual)) == set()


def test_the_help_text_gives_every_argument_with_its_default_and_meaning():
    lines = Pool.__doc__.rpartition("\n\n")[2].splitlines()
    assert lines == AsyncPool.__doc__.rpartition("\n\n")[2].splitlines()
    assert [line.partition("=")[0] for line in lines] == [*inspect.signature(Settings).parameters]
    assert "warm=2: Sandboxes kept ready." in lines
    assert "limits=Limits(): What one sandbox may use." in lines


def test_environment_variables_beat_the_file_and_flags_beat_both(choose):
    toml = "warm = 1\ntimeout = 1\nlevel = 1\nlit = true\n[limits]\npids = 21\ncpus = 1"
    chosen = choose(
        "--level=3", "--cpus=3", "--no-lit", toml=toml, TIMEOUT="2", LEVEL="2", CPUS="2"
    )
    assert chosen.pool == {"warm": 1, "timeout": 2, "limits": Limits(pids=21, cpus=3)}
    assert (chosen["level"], chosen["lit"]) == (3, False)


def test_only_what_was_given_is_passed_on_and_no_file_is_read_unasked(choose):
    Path("kernelpool.toml").write_text("warm = 9")
    chosen = choose(WARM="", CONFIG="kernelpool.toml", PORT_8000_TCP="tcp://x", SERVICE_HOST="x")
    assert (chosen.pool, chosen["level"]) == ({}, 8)


def test_a_command_passes_over_settings_that_it_left_out_and_has_no_flag_for_them(choose):
    assert choose(toml="warm = 1", MAX_WAITING="1", without=[LEASES]).pool == {}
    with pytest.raises(Exception, match="No such option"):
        choose("--warm", "1", without=["warm"])


def test_values_as_people_type_them(choose, monkeypatch):
    monkeypatch.setenv("MINE", "s=e,cret")
    chosen = choose(
        *("--timeout", "2m", "--idle-timeout", "None", "--max-output", "2 MB"),
        *("--preload", "json, csv", "--preload", "re", "--env", "A=1,2", "--env", "MINE"),
        *("--mounts", "./data:/data:ro"),
        WAIVE="none",
    )
    assert chosen.pool == {
        "timeout": 120,
        "idle_timeout": None,
        "limits": Limits(output="2m"),
        "preload": ["json", "csv", "re"],
        "env": {"A": "1,2", "MINE": "s=e,cret"},
        "mounts": {"data": "/data"},
        "waive": [],
    }
    assert choose(ENV='A=1, "B=2,3"').pool == {"env": {"A": "1", "B": "2,3"}}
    assert choose(toml="preload = []").pool == {"preload": []}


def test_paths_in_the_file_start_at_its_folder(choose, tmp_path):
    mounts = choose(toml='[mounts]\ntmp = "/data"').pool["mounts"]
    assert mounts == {str(tmp_path / "conf/tmp"): "/data"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(choose, encoding):
    toml = 'warm = 1\r\nsetup = """\r\né = 1\r\n"""\r\n'.encode(encoding)
    assert choose(toml=toml).pool == {"warm": 1, "setup": "é = 1\n"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"toml": "memroy = 1"}, "k.toml: 'memroy' is not a setting. Did you mean 'memory'?"),
        ({"toml": "idle-timeout = 1"}, "Did you mean 'idle_timeout'?"),
        ({"toml": "[limits]\ncpu = 1"}, "Did you mean 'cpus'?"),
        ({"toml": "[pool]\nwarm = 1"}, "Remove the line [pool]"),
        ({"toml": "pids = 20\n[limits]\npids = 30"}, "pids is set twice"),
        ({"toml": "[env]\nA = '1'\nmemory = '200m'"}, "memory is under [env]. Move it above"),
        ({"toml": "warm = 1\nmemory = 2g"}, "line 2"),
        ({"toml": "warm =\xa01"}, "no-break spaces"),
        ({"toml": "warm = true"}, "k.toml: warm must be a whole number."),
        ({"toml": "warm = 1.5"}, "k.toml: warm must be a whole number."),
        ({"toml": "timeout = 0"}, "timeout=0"),
        ({"MEMROY": "1g"}, "KERNELPOOL_MEMROY is not a setting. Did you mean KERNELPOOL_MEMORY?"),
        ({"LIT": "maybe"}, "KERNELPOOL_LIT must be true or false."),
        ({"TIMEOUT": "1,5"}, "KERNELPOOL_TIMEOUT must be seconds"),
    ],
)
def test_a_mistake_is_named_with_its_source(choose, given, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        choose(**given)


def test_an_error_does_not_repeat_what_may_be_a_secret(choose):
    with pytest.raises(ValueError, match="--env must be NAME=VALUE") as caught:
        choose("--env", "hunter2")
    assert "hunter2" not in str(caught.value)


PROFILES = """
cpus = 2
timeout = 5
env = { A = "1" }
[profiles.large]
memory = "8g"
timeout = "2m"
mounts = { data = "/data" }
[profiles.plain]
env = {}
limits = { cpus = 0.5 }
"""


def test_a_profile_in_the_file_has_the_limits_that_it_does_not_set(choose, tmp_path):
    assert choose("--pids=50", toml=PROFILES).pool["profiles"] == {
        "large": Profile(
            limits=Limits("8g", cpus=2, pids=50),
            timeout=120,
            mounts={str(tmp_path / "conf/data"): "/data"},
        ),
        "plain": Profile(limits=Limits(cpus=0.5, pids=50), env={}),
    }


def test_profiles_as_flags_and_as_an_environment_variable(choose):
    items = ["big.memory=2g", "big.env=A=1", "big.env=B=2", "cold.warm=0"]
    expected = {
        "big": Profile(limits=Limits("2g"), env={"A": "1", "B": "2"}),
        "cold": Profile(warm=0),
    }
    assert choose(*(f"--profiles={item}" for item in items)).pool == {"profiles": expected}
    assert choose(PROFILES=",".join(items)).pool == {"profiles": expected}


def test_a_command_with_one_session_takes_a_profiles_settings_below_its_flags(choose):
    chosen = choose("--profile=large", "--timeout=7", toml=PROFILES, without=[LEASES]).pool
    assert (chosen["limits"], chosen["timeout"]) == (Limits("8g", cpus=2), 7)
    assert choose(toml=PROFILES, without=[LEASES], PROFILE="plain").pool["env"] == {}
    assert choose(toml=PROFILES, without=[LEASES]).pool["limits"] == Limits(cpus=2)
    with pytest.raises(ValueError, match=r"no profile 'huge'.*default, large, plain"):
        choose("--profile=huge", toml=PROFILES, without=[LEASES])


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[profiles.a]\nmemroy = 1", "profile 'a': 'memroy' is not a setting of a profile. Did"),
        ("[profiles.a]\nmax_sessions = 1", "max_sessions is a setting of the whole pool"),
        ("[profiles.a]\nwarm = 'many'", "profile 'a': warm must be a whole number."),
        ("[profiles.a]\nmemory = '1m'", "profile 'a': memory='1m'"),
        ("[profiles.a]\ncpus = 1\n[profiles.a.limits]\ncpus = 2", "cpus is set twice"),
        ("[profiles.a.env]\nmemory = '1g'", "memory is under its env"),
        ("[profiles.default]\nwarm = 1", "the pool's own settings"),
        ("[profiles.'a b']", "A profile's name"),
        ("profiles = ['large']", "profiles must be NAME.KEY=VALUE"),
        ("max_memory = '2g'\n[profiles.a]\nmemory = '4g'", "4 GiB of one sandbox of the profile"),
    ],
)
def test_a_mistake_in_a_profile_is_named(choose, toml, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        choose(toml=toml)
