"""Turns a base into the sandbox image. The Dockerfile runs this once, as root, with no network."""

from __future__ import annotations

import compileall
import dataclasses
import importlib
import importlib.util
import os
import pwd
import py_compile
import re
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

RECIPE = Path(__file__).parent
UID = 10001
HOME = Path("/home/sandbox")
NETWORK_TOOLS = {"curl", "wget", "nc", "ncat", "netcat", "nc.openbsd", "nc.traditional"}
CJK_FONT = "Noto Sans CJK JP"
# Models ask for these by habit, and matplotlib logs a line for each text that misses its font.
CJK_ALIASES = {
    "Noto Sans CJK SC": ("SimHei", "Microsoft YaHei", "PingFang SC", "WenQuanYi Micro Hei"),
    "Noto Sans CJK TC": ("Microsoft JhengHei",),
    "Noto Sans CJK JP": ("IPAexGothic", "Meiryo", "MS Gothic", "Yu Gothic"),
    "Noto Sans CJK KR": ("Malgun Gothic", "NanumGothic"),
}


def install_wheels() -> None:
    wheels = sorted((RECIPE / "wheels").glob("*.whl"))
    # The base may have no pip, and pip can run from its own wheel.
    pip = next(wheel for wheel in wheels if wheel.name.startswith("pip-")) / "pip"
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-I", "-B", pip, "install", *options, *wheels],
        env={
            **os.environ,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_BREAK_SYSTEM_PACKAGES": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
        },
        check=True,
    )
    # A site folder that did not exist when this process started is not on its path.
    for name in ("purelib", "platlib"):
        site.addsitedir(sysconfig.get_path(name))
    importlib.invalidate_caches()


def add_user() -> None:
    if UID not in {entry.pw_uid for entry in pwd.getpwall()}:
        append("/etc/passwd", f"sandbox:x:{UID}:{UID}:sandbox:{HOME}:/bin/sh\n")
        append("/etc/group", f"sandbox:x:{UID}:\n")
    for folder in (HOME, Path("/workspace"), Path("/tmp")):
        folder.mkdir(parents=True, exist_ok=True)
    os.chown("/workspace", UID, UID)
    os.chmod("/tmp", 0o1777)
    # Code written for E2B looks for its files there.
    link(Path("/home/user"), Path("/workspace"))


def link_what_the_base_lacks() -> None:
    if not shutil.which("python"):
        link(Path("/usr/local/bin/python"), Path(sys.executable))
    # Debian's Python, moved to /usr/local, puts pip and the like in /usr/local/local/bin.
    for script in Path(sysconfig.get_path("scripts")).glob("*"):
        if not shutil.which(script.name):
            link(Path("/usr/local/bin", script.name), script)
    if certifi := package_folder("certifi"):
        link(Path(os.environ["SSL_CERT_FILE"]), certifi / "cacert.pem")
    if tzdata := package_folder("tzdata"):
        # Arrow and the C library look only here.
        link(Path("/usr/share/zoneinfo"), tzdata / "zoneinfo")
    if fonts := package_folder("noto_cjk_sans_otc"):
        for font in fonts.glob("*.ttc"):
            link(Path("/usr/share/fonts/noto-cjk", font.name), font)


def set_up_matplotlib() -> None:
    settings = Path(os.environ["MPLCONFIGDIR"])
    settings.mkdir(parents=True, exist_ok=True)
    matplotlib = package_folder("matplotlib")
    if matplotlib is None:
        return
    shutil.copyfile(RECIPE / "matplotlibrc", settings / "matplotlibrc")
    source = matplotlib / "font_manager.py"
    fallback = (RECIPE / "font_fallback.txt").read_text(encoding="utf-8")
    if fallback not in source.read_text(encoding="utf-8"):
        append(source, fallback)

    # The import writes the font cache.
    module = importlib.import_module("matplotlib.font_manager")
    fonts = module.fontManager.ttflist
    faces = {font.name: font for font in fonts if font.name.startswith("Noto Sans CJK")}
    for family, aliases in CJK_ALIASES.items():
        # Before 3.11, matplotlib sees only the first face of a collection.
        face = faces.get(family, faces[CJK_FONT])
        for name in (family, *aliases):
            # There is one weight; listed as bold too, it keeps bold titles from logging a miss.
            wanted = (dataclasses.replace(face, name=name, weight=weight) for weight in (400, 700))
            fonts.extend(font for font in wanted if font not in fonts)
    for cache in settings.glob("fontlist-*.json"):
        module.json_dump(module.fontManager, cache)


def compile_bytecode() -> None:
    folders = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
    for folder in folders:
        if folders.isdisjoint(folder.parents):
            # Layers round off modification times, which would void bytecode that checks them.
            # The result is ignored: packages ship templates that are not valid Python.
            compileall.compile_dir(
                folder,
                force=True,
                quiet=2,
                workers=min(os.cpu_count() or 1, 8),
                rx=re.compile(r"/tests?/"),
                invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
            )


def harden() -> None:
    """Remove download tools and setuid bits, which another base may have brought."""
    for folder, subfolders, names in os.walk("/"):
        if folder == "/":
            subfolders[:] = set(subfolders) - {"proc", "sys", "dev"}
        # Walking these takes longer than all the rest, and pip sets no setuid bits.
        subfolders[:] = set(subfolders) - {"site-packages", "dist-packages", "__pycache__"}
        for name in names:
            path = Path(folder, name)
            mode = path.lstat().st_mode
            if name in NETWORK_TOOLS and path.parent.name in ("bin", "sbin"):
                path.unlink()
            elif stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID):
                path.chmod(stat.S_IMODE(mode) & 0o777)


def package_folder(name: str) -> Path | None:
    found = importlib.util.find_spec(name)
    return Path(found.origin).parent if found and found.origin else None


def link(path: Path, target: Path) -> None:
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def append(path: str | Path, text: str) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(text)


def main() -> None:
    os.umask(0o022)
    steps = {
        "Installing the packages": (install_wheels, add_user, link_what_the_base_lacks),
        "Making the font cache": (set_up_matplotlib,),
        "Compiling bytecode": (compile_bytecode,),
        "Saving the image": (harden,),
    }
    for title, functions in steps.items():
        # The host's progress display shows lines with this mark.
        print(f"==> {title}", flush=True)
        for function in functions:
            function()
    shutil.rmtree(RECIPE)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # pip has said why, and a traceback would bury it.
        sys.exit(error.returncode)
