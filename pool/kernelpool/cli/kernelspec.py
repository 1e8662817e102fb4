"""kernelpool kernelspec install"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..config import LEASES
from ..jupyter import kernelspec
from .settings import CommandSettings, takes_settings
from .single import single_session

app = typer.Typer(help="Offer a sandbox to Jupyter as a kernel.")


@app.command()
@takes_settings(
    without=[LEASES, "store", "store_size", "store_expiry"], defaults=kernelspec.DEFAULTS
)
def install(
    settings: CommandSettings,
    name: Annotated[str, typer.Option(metavar="NAME", help="The kernel's name.")] = "kernelpool",
    sys_prefix: Annotated[
        bool, typer.Option("--sys-prefix", help="For this Python environment, not for this user.")
    ] = False,
) -> None:
    """Add a kernel that runs in a sandbox, with these settings."""
    from jupyter_core.paths import jupyter_data_dir

    name = kernelspec.check_name(name)
    data = Path(sys.prefix, "share", "jupyter") if sys_prefix else Path(jupyter_data_dir())
    folder = data / "kernels" / name
    kernelspec.check_folder(folder)
    # A bad setting should fail here, and the image be built here, and not behind a spinning tab.
    with single_session(settings.pool):
        kernelspec.install(folder, f"Python ({name})", settings.pool)
    print(f"Installed the kernel {name} in {folder}")
    print(f"Choose it in JupyterLab, or run: jupyter console --kernel {name}")
