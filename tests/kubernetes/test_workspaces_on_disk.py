"""What a cluster is asked for a workspace on disk, and what a pod checks of it."""

import asyncio
import contextlib
import dataclasses

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kernelpool import BackendError, Limits
from kernelpool.backends.kubernetes import inside, restrictions
from kernelpool.backends.kubernetes.api import Api
from kernelpool.backends.kubernetes.credentials import load_credentials
from kernelpool.backends.kubernetes.volumes import ClaimVolume
from kernelpool.spec import Spec, VolumeMount
from support.disks import Disk

from .test_without_a_cluster import config, kubeconfig  # noqa: F401

GIB = 2**30
SPEC = Spec(("python",), Limits(disk="10g"), image="image", storage_class="fast")


def workspace_of(mount):
    pod = restrictions.pod_spec(dataclasses.replace(SPEC, volume=mount))
    mounts = pod["containers"][0]["volumeMounts"]
    (name,) = (each["name"] for each in mounts if each["mountPath"] == "/workspace")
    (volume,) = (each for each in pod["volumes"] if each["name"] == name)
    return pod, volume


def test_kubelet_evicts_only_well_past_the_cap_that_the_supervisor_keeps():
    _, volume = workspace_of(VolumeMount("node", ""))
    assert volume["emptyDir"] == {"sizeLimit": str(10 * GIB + GIB // 2)}


def test_pod_on_a_claim_can_write_to_it_and_changes_no_file():
    pod, volume = workspace_of(VolumeMount("claim", "mine"))
    assert volume["persistentVolumeClaim"] == {"claimName": "mine"}
    security = pod["securityContext"]
    assert (security["fsGroup"], security["fsGroupChangePolicy"]) == (10001, "OnRootMismatch")


def test_pod_notices_a_claim_that_is_larger_than_was_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(inside, "_read", lambda path: "")  # this machine's other mounts
    with Disk(tmp_path / "claim", "32m") as disk:

        def gaps(size):
            return inside._disk_gaps({str(disk.path): {"size": size, "executable": True}})

        assert "larger than its limit" in gaps(16 * 2**20)["disk"]
        assert gaps(32 * 2**20) == gaps(None) == {}


@contextlib.asynccontextmanager
async def claims_server(kubeconfig_path, before_answer):
    claims = {}

    async def answer(request):
        if request.method == "POST":
            claim = await request.json()
            claims[claim["metadata"]["name"]] = claim
            return await before_answer() or web.json_response(claim)
        if not (claim := claims.get(name := request.path.rpartition("/")[2])):
            return web.json_response({"message": "not found"}, status=404)
        if request.method == "DELETE":
            del claims[name]
        return web.json_response(claim)

    async with RawTestServer(answer) as server:
        kubeconfig_path.write_text(config(server.port))
        api = Api(await load_credentials(), None)
        yield ClaimVolume(api, SPEC), claims
        await api.close()


async def test_claim_is_handed_over_until_it_is_gone(kubeconfig):  # noqa: F811
    async with claims_server(kubeconfig, lambda: asyncio.sleep(0)) as (volume, claims):
        await volume.create({"ownerReferences": ["the Job"]})
        claim = claims[volume.mount.source]
        assert claim["metadata"]["ownerReferences"] == ["the Job"]
        assert claim["spec"]["storageClassName"] == "fast"
        assert claim["spec"]["resources"]["requests"]["storage"] == str(10 * GIB)
        assert await volume.can_hand_over()
        await volume.remove()
        assert not claims and not await volume.can_hand_over()


async def test_creation_that_is_cancelled_or_fails_leaves_no_claim(kubeconfig):  # noqa: F811
    async def cancel():
        creation.cancel()

    async with claims_server(kubeconfig, cancel) as (volume, claims):
        creation = asyncio.ensure_future(volume.create({}))
        with pytest.raises(asyncio.CancelledError):
            await creation
        assert not claims

    async def fail():
        return web.json_response({"message": "timed out"}, status=504)

    async with claims_server(kubeconfig, fail) as (volume, claims):
        with pytest.raises(BackendError, match="timed out"):
            await volume.create({})
        assert not claims
