"""Real pip, resolving for a target that is not this host."""

import json

import pytest

from kernelpool.errors import BackendError
from kernelpool.image import recipe, wheels
from kernelpool.image.requirements import gather, parse_pins
from kernelpool.image.target import Target


def target(python="3.99", libc="glibc 2.31", machine="s390x"):
    markers = {
        "implementation_name": "cpython",
        "implementation_version": f"{python}.0rc1",
        "os_name": "posix",
        "platform_machine": machine,
        "platform_python_implementation": "CPython",
        "platform_release": "6.1",
        "platform_system": "Linux",
        "platform_version": "1",
        "python_full_version": f"{python}.1",
        "python_version": python,
        "sys_platform": "linux",
    }
    return Target("/usr/bin/python", "", libc, markers)


@pytest.fixture
def fetch(index, tmp_path):
    def fetch(pins="", packages=(), file=None, on=None):
        files = []
        if file is not None:
            files.append(tmp_path / "requirements.txt")
            files[0].write_text(file)
        wanted = gather(packages, files)
        found = wheels.fetch(pins, wanted, on or target(), tmp_path / "wheels", lambda _: None)
        return [wheel.name.removesuffix(".whl").removesuffix("-py3-none-any") for wheel in found]

    return fetch


def test_markers_of_dependencies_are_read_for_the_target(index, fetch):
    needs = ["there; platform_machine == 's390x'", "here; python_version < '3.99'"]
    index.add("alpha", "1.0", needs, python=">=3.99")
    index.add("there", "1.0")
    index.add("here", "1.0")
    assert fetch(packages=["alpha"]) == ["alpha-1.0", "there-1.0"]


@pytest.mark.parametrize(
    "libc, platform",
    [
        ("glibc 2.36", "manylinux_2_34"),
        ("glibc 2.31", "manylinux_2_28"),
        ("glibc 2.17", "manylinux2014"),
        ("musl 1.2.5", "musllinux_1_1"),
    ],
)
def test_the_wheel_is_the_best_that_the_targets_libc_can_load(index, fetch, libc, platform):
    for each in ("manylinux_2_34", "manylinux_2_28", "manylinux2014", "musllinux_1_1"):
        index.add("alpha", "1.0", tag=f"cp399-cp399-{each}_s390x")
    assert fetch("alpha==1.0", on=target(libc=libc)) == [f"alpha-1.0-cp399-cp399-{platform}_s390x"]


@pytest.mark.parametrize("packages, kept", [(["beta"], False), (["debugpy"], True)])
def test_debugpy_is_left_out_unless_it_is_named(index, fetch, packages, kept):
    index.add("alpha", "1.0", ["debugpy"])
    index.add("debugpy", "1.0")
    index.add("beta", "1.0")
    assert ("debugpy-1.0" in fetch("alpha==1.0", packages)) is kept


def test_a_conflict_names_both_sides_and_the_fix_works(index, fetch):
    index.add("numpy", "1.0")
    index.add("numpy", "2.0")
    index.add("beta", "1.0", ["numpy>=2"])
    with pytest.raises(ValueError, match="--with NAME") as caught:
        fetch("numpy==1.0", ["beta"])
    assert "kernelpool pins numpy==1.0" in str(caught.value)
    assert "beta 1.0 depends on numpy>=2" in str(caught.value)
    assert "\n" not in str(caught.value)
    assert fetch("numpy==1.0", ["beta", "NumPy"]) == ["beta-1.0", "numpy-2.0"]


def test_only_the_pins_that_conflict_are_lifted(index, fetch):
    for name in ("alpha", "gamma", "delta"):
        index.add(name, "1.0")
        index.add(name, "2.0")
    index.add("beta", "1.0", ["alpha>=2", "gamma>=2"])
    found = fetch("alpha==1.0\ngamma==1.0\ndelta==1.0", ["beta"])
    assert found == ["alpha-2.0", "beta-1.0", "delta-1.0", "gamma-2.0"]


def test_a_constraint_overrides_a_pin_and_adds_nothing(index, fetch, tmp_path):
    index.add("alpha", "1.0")
    index.add("alpha", "2.0")
    (tmp_path / "limits.txt").write_text("alpha<2\nbeta==1.0\n")
    assert fetch("alpha==2.0", file="-c limits.txt") == ["alpha-1.0"]


def test_an_unknown_package_is_the_callers_mistake(fetch):
    with pytest.raises(ValueError, match=r"no wheel of nosuch>=1 for Python 3\.99 on s390x"):
        fetch(packages=["nosuch>=1"])


def test_a_pin_that_the_index_lacks_is_not(fetch):
    with pytest.raises(BackendError, match=r"no wheel of alpha==1\.0 .*KERNELPOOL_BASE"):
        fetch("alpha==1.0 ; python_version >= '3'")


def test_an_index_out_of_reach_is_not_taken_for_a_missing_package(fetch, monkeypatch, closed_port):
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://user:secret@127.0.0.1:{closed_port}/simple")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://127.0.0.1:{closed_port}/extra")
    monkeypatch.setenv("PIP_RETRIES", "1")
    with pytest.raises(BackendError, match="cannot reach the package index") as caught:
        fetch(packages=["alpha"])
    assert "secret" not in str(caught.value)


def test_a_file_can_name_wheels_and_folders_beside_it(index, fetch, tmp_path):
    (tmp_path / "my wheels").mkdir()
    beta = index.add("beta", "1.0")
    beta.rename(tmp_path / "my wheels" / beta.name)
    gamma = index.add("gamma", "1.0")
    gamma.rename(tmp_path / gamma.name)
    assert fetch(file=f'-f "my wheels"\nbeta\n./{gamma.name}') == ["beta-1.0", "gamma-1.0"]


def test_hashes_in_a_file_are_checked(index, fetch):
    right, wrong = wheels.digest(index.add("beta", "1.0")), "sha256:" + "0" * 64
    assert fetch(file=f"beta==1.0 \\\n  --hash={wrong} \\\n  --hash={right}") == ["beta-1.0"]
    with pytest.raises(ValueError, match="matches none of its hashes"):
        fetch(file=f"beta==1.0 --hash={wrong}")


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_each_python_gets_one_exact_pin_of_each_package(python):
    markers = target(python).markers
    pins = parse_pins(recipe.load().pins)
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate(markers)]
    names = [pin.name for pin in pins]
    assert len(names) == len(set(names))
    assert {"ipykernel", "numpy", "pandas", "pip"} <= set(names)
    assert all([each.operator for each in pin.specifier] == ["=="] for pin in pins)


def test_the_minimal_pins_are_among_the_default_ones():
    files = recipe.load()
    minimal = {(pin.name, pin.specifier) for pin in parse_pins(files.minimal().pins)}
    assert minimal < {(pin.name, pin.specifier) for pin in parse_pins(files.pins)}
    assert {name for name, _ in minimal} & {"ipykernel", "numpy"} == {"ipykernel"}


def test_a_base_with_an_old_python_is_refused():
    with pytest.raises(BackendError, match=r"old:1 has CPython 3\.9"):
        Target.from_probe(json.dumps(vars(target("3.9"))), "old:1")
