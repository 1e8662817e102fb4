"""The default image on the default base, in the containerd image store."""

import subprocess

from image.test_default_image import *  # noqa: F403  (there, they run on the host's base)

from support.cells import evaluate

del test_an_image_that_is_there_costs_one_lookup_and_no_output  # noqa: F821  (here it is two)


def test_sandbox_is_a_copy_of_python_3_12_on_debian_13(client, pool, shared_session):
    assert ["driver-type", "io.containerd.snapshotter.v1"] in client.info()["DriverStatus"]
    code = "import platform, sys; platform.freedesktop_os_release()['VERSION_ID'], sys.version[:4]"
    assert evaluate(shared_session, code) == ("13", "3.12")
    assert pool.stats().snapshot == "on"


def test_no_wheel_needs_a_library_that_the_base_lacks(run):
    done = run("""
import pathlib, re, subprocess, sysconfig
files = list(pathlib.Path(sysconfig.get_path("platlib")).rglob("*.so*"))
listing = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
assert "libc.so.6 => /" in listing
print(sorted(set(re.findall(r"(\\S+) => not found", listing)) - {file.name for file in files}))
""")
    assert done.stdout == "[]\n"


def test_push_prints_the_digest_by_which_the_image_is_pulled(client, make_pool):
    name = "127.0.0.1:5000/kernel"
    command = ["kernelpool", "image", "build", "--tag", name, "--push"]
    pushed = subprocess.check_output(command, text=True).strip()
    assert pushed.startswith(f"{name}@sha256:")
    client.remove_image(name)
    assert not client.images(name)
    assert make_pool(image=pushed, snapshot=False).run("6 * 7").value == "42"
