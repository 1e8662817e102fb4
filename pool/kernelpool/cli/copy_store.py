"""kernelpool copy-store"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..config import Settings, is_bucket
from ..errors import StoreError
from ..text import count, one_line

_NO_LIMIT = "1000000g"


def copy_store(
    folder: Annotated[Path, typer.Argument(help="A store's folder. It is left as it is.")],
    bucket: Annotated[str, typer.Argument(help="As s3://BUCKET/PREFIX.")],
) -> None:
    """Copy the sessions of a folder store into a bucket. Stop the folder's pools first."""
    from ..store import create_storage
    from ..store.copying import copy_keys, copy_shared
    from ..store.folder import Folder

    if not is_bucket(bucket):
        raise ValueError(f"The target {bucket!r} must be like s3://bucket/prefix.")
    source = Folder(Settings(store=folder))
    if not source.path.is_dir():
        raise ValueError(f"There is no folder {folder}.")
    if not any(source.homes()):
        raise ValueError(f"{folder} holds no session. Is it the folder that was given as store?")
    target = create_storage(Settings(store=bucket, store_size=_NO_LIMIT, store_expiry=None))
    totals = Counter[str]()
    try:
        target.open()
        for name in copy_shared(source, target):
            cost = " The folder's links and E2B tokens will not work." * name.endswith(".secret")
            typer.echo(
                f"The bucket has another {one_line(name, 100)}, which stays.{cost}", err=True
            )
        for outcome in copy_keys(source, target):
            totals["left" if outcome.problem else "copied" if outcome.copied else "there"] += 1
            if outcome.problem:
                typer.echo(
                    f"Not copied: {one_line(outcome.name, 100)}: {outcome.problem}", err=True
                )
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise StoreError(
            f"The copy stopped after {count(totals['copied'], 'session')}: "
            f"{where}{error.strerror}. The same command goes on from there."
        ) from None
    finally:
        target.leave()
    typer.echo(
        f"Copied {count(totals['copied'], 'session')} to {target.name}; "
        f"{totals['there']} were there already."
    )
    if totals["left"]:
        raise typer.Exit(1)
