"""kernelpool image"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..config import LEASES, LIMITS, SANDBOX, STORE
from .settings import CommandSettings, takes_settings

app = typer.Typer(help="Build the image that sandboxes run.")


@app.command()
@takes_settings(without=[LIMITS, SANDBOX, LEASES, STORE])
def build(
    settings: CommandSettings,
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="PKG", help="A package to add, as for pip. Repeatable."),
    ] = None,
    requirements: Annotated[
        list[Path] | None,
        typer.Option("-r", "--requirement", metavar="FILE", help="A file of them. Repeatable."),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option("--base", metavar="IMAGE", help="An image with Python 3.10+, or host."),
    ] = None,
    tag: Annotated[
        str | None, typer.Option("--tag", metavar="NAME", help="A name of your own for the image.")
    ] = None,
    minimal: Annotated[
        bool, typer.Option("--minimal", help="The kernel alone, as a base for --with.")
    ] = False,
    push: Annotated[
        bool, typer.Option("--push", help="Push it to the registry that --tag names.")
    ] = False,
    platform: Annotated[
        str | None,
        typer.Option(
            "--platform", metavar="NAME", help="linux/amd64 or linux/arm64, if not the engine's."
        ),
    ] = None,
) -> None:
    """Build the default image, or one with more packages, and print its tag."""
    from ..backends.building import build_for
    from ..backends.docker import connect
    from ..image.engine import own_platform
    from ..image.push import check_destination, push_image
    from .errors import say

    backend = settings.pool.get("backend", "auto")
    if push:
        check_destination(tag)
        if backend not in ("auto", "docker", "kubernetes"):
            raise ValueError(f"--push needs Docker, not {backend}. Add --backend docker.")
    built = build_for(
        "docker" if push else backend,
        packages=packages or (),
        requirements=requirements or (),
        base=base,
        tag=tag,
        minimal=minimal,
        platform=platform,
    )
    if push:
        with connect() as client:
            built = push_image(client, built)
            if not platform:
                say(f"It is for {own_platform(client)}. For other machines, give --platform.")
    print(built, flush=True)
    if packages or requirements or base or minimal or platform:
        say(f'Use it with --image {built}, or Pool(image="{built}").')
