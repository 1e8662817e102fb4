"""From the source to the sdist, to the wheel, to a fresh environment, where the demo runs."""

import email
import os
import re
import shutil
import stat
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import kernelpool

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]

# Rows, and mean body mass in grams, of the published data set.
PUBLISHED = {"Adelie": (152, 3700.66), "Chinstrap": (68, 3733.09), "Gentoo": (124, 5076.02)}

LOCATE = """
import site, sys
others, sys.path[:] = sys.path[:], []
site.addsitedir(sys.argv[1])
sys.path += others
from kernelpool.backends.profiles import SECCOMP_FILE
from kernelpool.image import recipe
from kernelpool.kernel.launch import guest_sources
from kernelpool.kernel_image.guest import frames
print(frames.__file__, SECCOMP_FILE.resolve(strict=True), "pandas" in recipe.load().pins, sep="\\n")
print("EDITED = True\\n" in guest_sources().values())
"""


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.pop("FORCE_COLOR", None)
    environment |= {"COLUMNS": "100", "PYTHONUTF8": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # With neither --sdist nor --wheel, it builds the wheel from the sdist.
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def command(dist, tmp_path_factory):
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", home / "bin/python")
    call(*pip, "install", "--no-compile", *dist.glob("*.whl"), cwd=home)
    return home / "bin/kernelpool"


@pytest.fixture(scope="module")
def demo(command, tmp_path_factory):
    """What it printed, and the folder that it ran in, which held an earlier report."""
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "demo-output").mkdir()
    (folder / "demo-output/report.md").write_text("mine")
    return call(command, "demo", cwd=folder), folder


def test_the_top_level_folders_are_real_files_in_both_archives(dist):
    expected = {
        f"kernelpool/{path.relative_to(ROOT)}"
        for folder in ("kernel_image", "seccomp")
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {"kernelpool/kernel_image/Dockerfile", "kernelpool/seccomp/kernelpool.json"} < expected
    expected |= {"kernelpool/py.typed", "kernelpool/cli/demo/CREDIT.md"}

    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        assert [member.name for member in sdist if not member.isfile()] == []
        held = {re.sub("^[^/]+/(pool/kernelpool/)?", "kernelpool/", m.name) for m in sdist}
        assert expected - held == set()
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        assert not any(stat.S_ISLNK(entry.external_attr >> 16) for entry in wheel.infolist())
        assert expected - set(wheel.namelist()) == set()
        assert [name for name in wheel.namelist() if not name.startswith("kernelpool")] == []


@pytest.mark.parametrize("editable", [False, True], ids=["wheel", "editable"])
def test_a_download_without_links_installs_and_imports(tmp_path, editable):
    source, site = tmp_path / "download", tmp_path / "site"
    for name in ("pool", "kernel_image", "seccomp"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    assert [path for path in source.rglob("*") if path.is_symlink()] == []

    options = ("--no-deps", "--no-build-isolation", "--no-compile", "--target", site)
    call(sys.executable, "-m", "pip", "install", *options, *["-e"] * editable, source)
    (source / "kernel_image/guest/later.py").write_text("EDITED = True\n")
    printed = call(sys.executable, "-c", LOCATE, site, cwd=tmp_path).splitlines()

    home = source if editable else site / "kernelpool"
    files = ("kernel_image/guest/frames.py", "seccomp/kernelpool.json")
    assert printed == [*(str(home / file) for file in files), "True", str(editable)]


def test_every_extra_has_releases_for_the_oldest_python(dist, tmp_path):
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        [name] = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = email.message_from_bytes(wheel.read(name))
    oldest = metadata["Requires-Python"].removeprefix(">=")
    # pip would evaluate the markers for this interpreter.
    needs = {
        f"{need.name}{need.specifier}"
        for need in map(Requirement, metadata.get_all("Requires-Dist"))
        if not need.marker or need.marker.evaluate({"python_version": oldest, "extra": "all"})
    }
    assert any(need.startswith("mcp") for need in needs)
    options = ("--no-deps", "--only-binary=:all:", f"--python-version={oldest}")
    call(sys.executable, "-m", "pip", "download", *options, *needs, cwd=tmp_path)


def test_the_package_the_command_and_the_wheel_have_one_version(dist, command):
    [wheel] = dist.glob("*.whl")
    assert wheel.name.split("-")[1] == kernelpool.__version__
    assert call(command, "--version") == f"kernelpool {kernelpool.__version__}\n"


def test_every_dependency_of_the_tests_is_pinned_and_no_pin_names_a_host():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lists = project["project"]["optional-dependencies"] | project["dependency-groups"]
    lists["bench"] = []  # it has an environment of its own, with the image's pins
    needs = sum(lists.values(), project["project"]["dependencies"])
    names = {canonicalize_name(Requirement(need).name) for need in needs if isinstance(need, str)}
    pins = (ROOT / "constraints.txt").read_text()

    assert names - set(re.findall(r"^(\S+)==", pins, re.M)) == {"kernelpool"}, "run `make pins`"
    assert "://" not in pins


@pytest.mark.parametrize("name", ["serve", "mcp"])
def test_a_missing_extra_names_this_environments_pip(command, name):
    done = subprocess.run([command, name], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert f'{command.with_name("python")} -m pip install "kernelpool[server]"' in done.stderr


def test_the_demos_means_are_the_published_ones(demo):
    text, folder = demo
    shown = re.findall(r"│ (\w+) +(\d+) +(\d+\.\d+)$", text, re.MULTILINE)
    assert {name: (int(rows), float(mean)) for name, rows, mean in shown} == PUBLISHED
    report = (folder / "demo-output-2/report.md").read_text()
    for name, (rows, mean) in PUBLISHED.items():
        assert f"{name}: {mean} g ({rows} penguins)" in report
    assert "Kristen Gorman" in text


def test_the_demo_saves_its_plot_and_replaces_no_file(demo):
    _, folder = demo
    assert (folder / "demo-output-2/penguins.png").read_bytes().startswith(b"\x89PNG")
    assert [path.read_text() for path in (folder / "demo-output").iterdir()] == ["mine"]


def test_the_demo_goes_on_after_each_failure_and_keeps_conversations_apart(demo):
    told = re.findall(r"told │ (.*)", demo[0])[-5:]
    starts = ["Timeout", "'Gentoo'", "Out of memory", "# Mean body", "files: []  df defined: False"]
    assert [line[: len(start)] for line, start in zip(told, starts, strict=True)] == starts
    assert float(re.search(r"Loop for ever.* ([\d.]+) s$", demo[0], re.MULTILINE)[1]) >= 2
