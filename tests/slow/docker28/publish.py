"""publish.py REGISTRY LAYER: pushes the layer as python:3.12-slim.

As on Docker Hub, the tag names an index of several platforms. They share the one layer here.
"""

import gzip
import hashlib
import json
import sys
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

OCI = "application/vnd.oci.image"
CONFIG = {
    "Env": [
        "PATH=/usr/local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LANG=C.UTF-8",
    ],
    "Cmd": ["python3"],
}

repository = f"http://{sys.argv[1]}/v2/library/python"
http = requests.Session()
http.mount("http://", HTTPAdapter(max_retries=Retry(8, backoff_factor=0.1)))  # it is starting
http.hooks["response"].append(lambda response, **_: response.raise_for_status())


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def push_blob(kind, data):
    upload = http.post(f"{repository}/blobs/uploads/").headers["Location"]
    http.put(upload, data, params={"digest": digest(data)})
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def push_manifest(kind, tag=None, **fields):
    kind = f"{OCI}.{kind}.v1+json"
    data = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
    http.put(f"{repository}/manifests/{tag or digest(data)}", data, headers={"Content-Type": kind})
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


compressed = Path(sys.argv[2]).read_bytes()
layer = push_blob("layer.v1.tar+gzip", compressed)
files = {"type": "layers", "diff_ids": [digest(gzip.decompress(compressed))]}
manifests = []
for architecture in ("arm64", "amd64"):
    platform = {"os": "linux", "architecture": architecture}
    settings = json.dumps(platform | {"config": CONFIG, "rootfs": files, "history": [{}]})
    config = push_blob("config.v1+json", settings.encode())
    manifest = push_manifest("manifest", config=config, layers=[layer])
    manifests.append(manifest | {"platform": platform})
push_manifest("index", "3.12-slim", manifests=manifests)
