"""The user's login for one registry, as the `docker` command has it. No other is ever read."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from typing import Any

import docker.auth
import docker.errors
import docker.utils.config

from ..text import one_line


@dataclass(frozen=True)
class Login:
    """With no `credentials` a request is anonymous, which is enough for a public image."""

    credentials: dict[str, Any] = field(default_factory=dict, repr=False)
    problem: str = ""  # why there are none, where there should have been

    def explain(self, cause: str) -> str:
        return f"{cause}; no login was sent, as {self.problem}" if self.problem else cause


def login_for(image: str) -> Login:
    source = "Docker's config.json"
    try:
        registry, _ = docker.auth.resolve_repository_name(image)
        config = docker.utils.config.load_general_config()
        # The library gives up at the first malformed entry, whichever registry it is for.
        own = {
            name: entry
            for name, entry in (config.get("auths") or {}).items()
            if docker.auth.resolve_index_name(name) == registry and any(entry.values())
        }
        logins = docker.auth.AuthConfig(config | {"auths": docker.auth.AuthConfig.parse_auth(own)})
        if helper := logins.get_credential_store(registry):
            source = f"docker-credential-{helper}"
            if not shutil.which(source):
                return Login(problem=f"{source}, which config.json names, is not on the PATH")
        return Login(logins.resolve_authconfig(registry) or {})
    except docker.errors.DockerException as error:
        return Login(problem=f"{source} failed: {one_line(str(error.__cause__ or error))}")
    except (ValueError, LookupError, TypeError, AttributeError):
        # Not the error's own words, which could quote a secret.
        return Login(problem=f"what {source} has for that registry is malformed")
