"""A real image registry on loopback, images to put in it, and a login in front of it."""

import base64
import gzip
import hashlib
import json
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from support import needs
from support.waiting import eventually

USER, PASSWORD = "me", "right-password"

_TYPES = "application/vnd.docker"


@contextmanager
def serve(folder):
    """Gives its host and port."""
    program = needs.need_program("docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        name = "{}:{}".format(*free.getsockname())
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    settings = folder / "config.yml"
    settings.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": name}}))

    log = folder / "log"
    with (
        log.open("w") as sink,
        subprocess.Popen([program, "serve", settings], stdout=sink, stderr=sink) as server,
    ):
        try:
            eventually(lambda: "listening on" in log.read_text())
            yield name
        finally:
            server.kill()


def publish(registry, repository, layers, label):
    """Pushes `latest`, with one image for each architecture and tar file in `layers`."""
    with httpx.Client(base_url=f"http://{registry}/v2/{repository}", trust_env=False) as http:

        def blob(kind, data):
            url = httpx.URL(http.post("/blobs/uploads/").headers["location"])
            http.put(url.copy_add_param("digest", _digest(data)), content=data).raise_for_status()
            return {"mediaType": f"{_TYPES}.{kind}", "size": len(data), "digest": _digest(data)}

        def manifest(kind, **fields):
            kind = f"{_TYPES}.distribution.{kind}.v2+json"
            data = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
            http.put(
                "/manifests/latest", content=data, headers={"content-type": kind}
            ).raise_for_status()
            return {"mediaType": kind, "size": len(data), "digest": _digest(data)}

        images = []
        for architecture, layer in layers.items():
            platform = {"os": "linux", "architecture": architecture}
            config = platform | {
                "config": {"Labels": {label: "1"}, "Env": ["PATH=/usr/local/bin:/usr/bin"]},
                "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
                "history": [{"created": "2020-01-01T00:00:00Z"}],
                "created": "2020-01-01T00:00:00Z",
            }
            image = manifest(
                "manifest",
                config=blob("container.image.v1+json", json.dumps(config).encode()),
                layers=[blob("image.rootfs.diff.tar.gzip", gzip.compress(layer, 0))],
            )
            images.append(image | {"platform": platform})
        if len(images) > 1:
            manifest("manifest.list", manifests=images)
    return f"{registry}/{repository}"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@contextmanager
def behind_a_login(registry):
    """As Docker Hub, it refuses a wrong login for any image. Only "private" needs a login."""
    right = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        default_request_version = "HTTP/1.0"  # containerd tries TLS first, and needs a status line

        def do_GET(self):
            given = self.headers["Authorization"]
            if self.path.startswith("/token"):
                if token := {None: "guest", right: "member"}.get(given):
                    return self.reply(200, {"token": token})
            elif given == "Bearer member" or (given and "/private/" not in self.path):
                return self.reply(307, {}, Location=f"http://{registry}{self.path}")
            error = {"code": "UNAUTHORIZED", "message": "authentication required"}
            realm = f'Bearer realm="http://{name}/token",service="test"'
            return self.reply(401, {"errors": [error]}, **{"WWW-Authenticate": realm})

        do_HEAD = do_GET

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(404, {})  # no OAuth, so containerd asks for its token by GET

        def reply(self, status, body, **headers):
            self.send_response(status)
            for header in {"Content-Type": "application/json", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        name = "{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield name
        finally:
            server.shutdown()
