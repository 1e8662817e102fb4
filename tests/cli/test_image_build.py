# ruff: noqa: F811  (pytest takes the imported fixtures as arguments)

from pathlib import Path

import pytest
from image.conftest import client, index, label, run_in, tiny  # noqa: F401

from kernelpool.image import ensure_image


def test_with_no_options_it_prints_the_default_tag(cli, client):
    tag = ensure_image(client)
    assert cli("image", "build") == (0, f"{tag}\n", "")


@pytest.mark.slow
def test_packages_are_in_the_image_that_it_names(cli, tiny, index, label, run_in):
    index.add("beta", "2.0")
    index.add("gamma", "3.0")
    Path("more.txt").write_text("gamma\n")
    options = ("--with", "beta", "-r", "more.txt", "--base", "host", "--tag", label)
    code, out, err = cli("image", "build", *options)
    assert (code, out) == (0, f"{label}\n"), err
    assert f"--image {label}" in err
    check = "import beta, gamma; print(beta.version, gamma.version)"
    assert run_in(label, check).stdout == "2.0 3.0\n"


def test_bad_arguments(cli):
    assert cli("image", "build", "-r", "nope.txt").is_error(2, "nope.txt")
    assert cli("image", "build", "--with", "two words").is_error(2, "two words")
    assert cli("image", "build", "--base", "Not A Name").is_error(2, "no image's name")
