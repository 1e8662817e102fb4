"""Where libraries put what does not fit in memory. Such files are never results, and never kept."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import sys

#: A file is uploaded under this prefix and then renamed, so no cell sees half of it.
PARTIAL = ".kernelpool-partial-"
FOLDER = ".kernelpool-tmp"

# DuckDB heeds no TMPDIR: it spills into .tmp in the working directory, or beside its database.
is_temporary = re.compile(
    rf"{re.escape(PARTIAL)}.*|{re.escape(FOLDER)}"
    r"|duckdb_temp_(storage(_[A-Z0-9]+)?-\d+\.tmp|block-\d+\.block)"
).fullmatch

_ROOMY = 2 * 2**30

_folder = ""


def prepare(workspace: str, memory: int) -> None:
    """For a workspace on disk, before the kernel starts. /tmp is memory, so it is no help."""
    global _folder
    _folder = folder = f"{workspace}/{FOLDER}"
    remove(folder)
    keep_folder()
    os.environ.update(
        TMPDIR=folder,
        POLARS_TEMP_DIR=folder,
        POLARS_OOC_SPILL_DIR=folder,
        POLARS_ENGINE_AFFINITY="streaming",  # else `collect` loads each column that it uses, whole
        # DuckDB takes 80% of this, or else of the limit, which leaves Python too little. It is the
        # only way to tell every connection of less.
        SLURM_MEM_PER_NODE=str(memory * 8 // 10 // 10**6),
    )
    if memory < _ROOMY:  # its allocator would keep what it has freed on top of that, for speed
        os.environ["DUCKDB_JE_MALLOC_CONF"] = "dirty_decay_ms:0,muzzy_decay_ms:0"
    # Linux does not enforce this limit, but `sort` sizes its buffer by it, and else by the host.
    resource.setrlimit(
        resource.RLIMIT_RSS, (memory // 4, resource.getrlimit(resource.RLIMIT_RSS)[1])
    )
    if tempfile := sys.modules.get("tempfile"):  # a snapshot has chosen /tmp already
        vars(tempfile)["tempdir"] = None


def keep_folder() -> None:
    """A cell that empties the workspace removes it too."""
    if _folder:
        with contextlib.suppress(OSError):
            os.mkdir(_folder, 0o700)


def remove(path: str) -> None:
    """What an earlier sandbox left on the disk."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass
