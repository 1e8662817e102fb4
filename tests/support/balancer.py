"""deploy/nginx.conf on loopback. It gives each request to the next replica that is up."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx

from .failover import NGINX, running
from .needs import need_program
from .s3 import free_port
from .server import TOKEN
from .waiting import eventually

_SHIPPED = Path(__file__).parents[2] / "deploy" / "nginx.conf"


@contextlib.contextmanager
def balancer(folder, replicas):
    """It gives `url`, `port` and `http`, as a Server has them."""
    port, site, config = free_port(), folder / "site.conf", folder / "nginx.conf"
    servers = "".join(f"server {urlsplit(each.url).netloc} max_fails=0;\n" for each in replicas)
    text, upstreams = re.subn(r"(?: *server [\d.]+:.*\n)+", servers, _SHIPPED.read_text())
    text, listeners = re.subn(r"listen \d+", f"listen 127.0.0.1:{port}", text)
    assert (upstreams, listeners) == (1, 1)
    site.write_text(text)
    config.write_text(NGINX.format(site))
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {TOKEN}"}
    with (
        running(need_program("nginx"), "-p", folder, "-c", config, "-e", "stderr") as process,
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/healthz").is_success

        eventually(is_up)
        yield SimpleNamespace(url=url, port=port, http=http)
