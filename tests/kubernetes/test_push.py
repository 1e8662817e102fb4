# ruff: noqa: F811  (pytest takes the imported fixtures as arguments)

import httpx
import pytest
from cli.conftest import cli  # noqa: F401
from image.conftest import client, closed_port, index, label, tiny  # noqa: F401

from kernelpool.image import ensure_image


def test_tag_with_no_registry_is_refused(cli):
    assert cli("image", "build", "--push").is_error(2, "--tag")
    assert cli("image", "build", "--push", "--tag", "me/private").is_error(2, "registry")


@pytest.mark.slow
def test_it_prints_the_digest_that_the_registry_has(cli, client, tiny, registry, closed_port):
    ensure_image(client)
    code, out, err = cli("image", "build", "--tag", f"{registry}/kernel:1", "--push")
    assert code == 0, err
    accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
    url = f"http://{registry}/v2/kernel/manifests/1"
    digest = httpx.get(url, headers=accept, trust_env=False).headers["docker-content-digest"]
    assert out == f"{registry}/kernel@{digest}\n"

    failed = cli("image", "build", "--tag", f"127.0.0.1:{closed_port}/kernel", "--push")
    assert failed.is_error(125, "could not be pushed", "docker login")
