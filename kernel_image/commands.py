"""Everyday commands, for a base that lacks them. Each takes the original's usual options.

install.py links each name in COMMANDS to this program, which looks at the name that it is run by.
"""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import itertools
import os
import shutil
import signal
import sys
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any


def parse(flags: str, *operands: str, **valued: Any) -> argparse.Namespace:
    """`flags` are letters, `valued` options with their defaults. An operand may end in * or +."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--help", action="help")
    for flag in flags:
        parser.add_argument(f"-{flag}", action="store_true")
    for flag, default in valued.items():
        parser.add_argument(f"-{flag}", default=default, type=type(default))
    for operand in operands:
        name = operand.rstrip("*+")
        parser.add_argument(name, nargs=operand.removeprefix(name) or None)
    return parser.parse_intermixed_args()


def contents(names: list[str]) -> bytes:
    return b"".join(Path(name).read_bytes() for name in names) if names else sys.stdin.buffer.read()


def unzip() -> None:
    options = parse("jlnopqt", "archive", "patterns*", d=".")
    with zipfile.ZipFile(options.archive) as archive:
        for pattern in options.patterns:
            if not fnmatch.filter(archive.namelist(), pattern):
                sys.exit(f"unzip: {options.archive} has no {pattern}")
        for entry in archive.infolist():
            if not any(fnmatch.fnmatch(entry.filename, each) for each in options.patterns or "*"):
                continue
            if options.j:
                entry.filename = entry.filename.rpartition("/")[2]
            if options.l:
                print(f"{entry.file_size:>10}  {entry.filename}")
            elif options.p or options.t:
                with archive.open(entry) as source, open(os.devnull, "wb") as null:
                    shutil.copyfileobj(source, null if options.t else sys.stdout.buffer)
            elif not entry.filename:
                continue
            elif options.o or not Path(options.d, entry.filename).is_file():
                path = archive.extract(entry, options.d)
                if not options.q:
                    print(f"  inflating: {os.path.relpath(path)}")
            elif not options.n:
                sys.exit(f"unzip: {entry.filename} exists. Add -o to replace it, or -n to keep it.")
    if options.t:
        print(f"No errors detected in {options.archive}.")


def zip_() -> None:
    options = parse("jqr9", "archive", "paths+")
    target = Path(options.archive if "." in options.archive else f"{options.archive}.zip")
    paths = [Path(name) for name in options.paths]
    paths += [inner for path in paths if options.r for inner in sorted(path.rglob("*"))]
    names = {
        path.name if options.j else str(path).lstrip("/"): path
        for path in paths
        if path.resolve() not in (target.resolve(), Path.cwd())
        if not (options.j and path.is_dir())
    }
    # An archive that exists is updated, and stays as it was if that fails.
    fresh = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(fresh, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            if target.exists():
                with zipfile.ZipFile(target) as old:
                    for entry in old.infolist():
                        if entry.filename.rstrip("/") not in names:
                            archive.writestr(entry, old.read(entry))
            for name, path in names.items():
                archive.write(path, name)
                if not options.q:
                    print(f"  adding: {name}")
        fresh.replace(target)
    finally:
        fresh.unlink(missing_ok=True)


def compress(library: str, suffix: str, implied: str) -> None:
    sys.argv[1:1] = implied.split()
    options, module = parse("cdfkqvz123456789", "files*"), importlib.import_module(library)
    for name in options.files or [None]:
        target: str | int = sys.stdout.fileno()
        if name and not options.c:
            target = name.removesuffix(suffix) if options.d else name + suffix
            if target == name or (os.path.exists(target) and not options.f):
                sys.exit(f"{target} exists. Add -c to write to standard output.")
        with (
            open(name or 0, "rb") as source,
            open(target, "wb", closefd=target != 1) as sink,
            module.open(source) if options.d else module.open(sink, "wb") as codec,
        ):
            shutil.copyfileobj(*((codec, sink) if options.d else (source, codec)))
        if name and not (options.c or options.k):
            os.unlink(name)


def file() -> None:
    chardet, filetype = map(importlib.import_module, ("chardet", "filetype"))
    options = parse("biL", "files+")
    for name in options.files:
        if os.path.isdir(name):
            kind = "directory"
        else:
            with open(name, "rb") as source:
                start = source.read(2**18)
            if not start:
                kind = "empty"
            elif not (kind := filetype.guess_mime(start)):
                encoding = chardet.detect(start)["encoding"]
                kind = f"text/plain; charset={encoding}" if encoding else "data"
        print(kind if options.b else f"{name}: {kind}")


def tree() -> None:
    options = parse("ad", "folders*", L=sys.maxsize)

    def lines(folder: Path, indent: str, depth: int) -> Iterator[str]:
        shown = (path for path in folder.iterdir() if options.a or path.name[0] != ".")
        paths = sorted(path for path in shown if path.is_dir() or not options.d)
        for path in paths:
            last = path is paths[-1]
            yield f"{indent}{'└── ' if last else '├── '}{path.name}"
            if depth > 1 and path.is_dir() and not path.is_symlink():
                yield from lines(path, indent + ("    " if last else "│   "), depth - 1)

    for folder in options.folders or ".":
        print(folder, *lines(Path(folder), "", options.L), sep="\n")


def column() -> None:
    options = parse("nt", "files*", s="")
    lines = contents(options.files).decode(errors="replace").splitlines()
    rows = [line.split(options.s or None) for line in lines]
    widths = [max(map(len, cells)) for cells in itertools.zip_longest(*rows, fillvalue="")]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def xxd() -> None:
    options = parse("", "files*", l=sys.maxsize)
    with open(options.files[0] if options.files else 0, "rb") as source:
        for offset in range(0, options.l, 16):
            if not (row := source.read(min(16, options.l - offset))):
                break
            text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
            print(f"{offset:08x}: {row.hex(' ', -2):39}  {text}")


def less() -> None:
    """There is no terminal to page on."""
    sys.stdout.buffer.write(contents(parse("FNRSX", "files*").files))


def ps() -> None:
    """Every process of a sandbox is the user's own, so all are listed, whatever the options."""
    print("  PID  PPID      RSS STAT       COMMAND")
    fields = ["pid", "ppid", "memory_info", "status", "cmdline"]
    for process in importlib.import_module("psutil").process_iter(fields):
        pid, parent, memory, status, words = map(process.info.get, fields)
        command = " ".join(" ".join(words or ()).split())[:200]
        print(f"{pid:5} {parent:5} {memory.rss // 1024:8} {status:10} {command}")


def free() -> None:
    """The original would show the host's memory."""
    options = parse("bghkm")
    total = int(os.environ.get("KERNELPOOL_MEMORY_BYTES", 0))
    folders = (Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory"))
    stat = next((path for each in folders if (path := each / "memory.stat").exists()), None)
    if not total or not stat:
        sys.exit("free: this sandbox's use of memory cannot be read")
    counts = dict(line.split() for line in stat.read_text("ascii").splitlines())
    shared = int(counts["shmem"])
    used = int(counts.get("anon") or counts["rss"]) + shared
    shift = 0 if options.b else 30 if options.g else 20 if options.m or options.h else 10
    sizes = (total, used, total - used, shared, total - used)
    print(" " * 4, *(f"{title:>11}" for title in ("total", "used", "free", "shared", "available")))
    print("Mem:", *(f"{size >> shift}{'Mi' * options.h}".rjust(11) for size in sizes))


COMMANDS: dict[str, Callable[[], None]] = {
    **{command.__name__: command for command in (column, file, free, less, ps, tree, unzip, xxd)},
    "zip": zip_,
    "bzip2": partial(compress, "bz2", ".bz2", ""),
    "bunzip2": partial(compress, "bz2", ".bz2", "-d"),
    "bzcat": partial(compress, "bz2", ".bz2", "-dc"),
    "xz": partial(compress, "lzma", ".xz", ""),
    "unxz": partial(compress, "lzma", ".xz", "-d"),
    "xzcat": partial(compress, "lzma", ".xz", "-dc"),
}

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in `xxd file | head`
    program = Path(sys.argv[0]).name
    try:
        COMMANDS[program]()
    except Exception as error:
        sys.exit(f"{program}: {error}")
