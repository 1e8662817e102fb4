"""Turns a base into the sandbox image. It runs once, as root, with no network."""

from __future__ import annotations

import compileall
import dataclasses
import importlib
import importlib.util
import os
import pwd
import py_compile
import re
import runpy
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

RECIPE = Path(__file__).parent
UID = 10001
HOME = Path("/home/sandbox")
NETWORK_TOOLS = {"curl", "wget", "nc", "ncat", "netcat", "nc.openbsd", "nc.traditional"}
# Over a third of all the files: test suites, and type stubs of packages that the image lacks.
# And one font, whose licence is the GPL.
LEFT_OUT = re.compile(
    r"(matplotlib|networkx|pandas|pyarrow|scipy|sklearn|statsmodels|sympy)/(.+/)?tests/"
    r"|jedi/third_party/(typeshed/stubs|django-stubs)/"
    r"|reportlab/fonts/DarkGarden"
)
# What Python 3.13 does by itself. The guest sets the environment variable from `cpus`.
CPU_COUNT_HOOK = (
    "import os; count = os.environ.get('PYTHON_CPU_COUNT', ''); "
    "count.isdecimal() and setattr(os, 'cpu_count', int(count).__int__)\n"
)

FONTS = Path("/usr/share/fonts")
FONT_PACKAGES = ("noto_cjk_sans_otc", "fontpkg_noto_sans_thai", "fontpkg_noto_sans_devanagari")
CJK_FONT = "Noto Sans CJK JP"
# Models ask for these by habit, and matplotlib logs a line for each text that misses its font.
FAMILY_ALIASES = {
    "Noto Sans CJK SC": ("SimHei", "Microsoft YaHei", "PingFang SC", "WenQuanYi Micro Hei"),
    "Noto Sans CJK TC": ("Microsoft JhengHei",),
    "Noto Sans CJK JP": ("IPAexGothic", "Meiryo", "MS Gothic", "Yu Gothic"),
    "Noto Sans CJK KR": ("Malgun Gothic", "NanumGothic"),
    "Noto Sans Thai": (),
    "Noto Sans Devanagari": (),
    "DejaVu Sans": ("Arial", "Calibri", "Helvetica", "Liberation Sans", "Segoe UI", "Verdana"),
    "DejaVu Sans Mono": ("Consolas", "Courier New", "Liberation Mono"),
    "STIXGeneral": ("Georgia", "Liberation Serif", "Times New Roman"),
}
# Pillow asks by a file's name, and reportlab by its path on Debian.
FILE_ALIASES = {
    "DejaVuSans.ttf": "arial Arial calibri Helvetica verdana liberation/LiberationSans-Regular",
    "DejaVuSans-Bold.ttf": "arialbd Arial-Bold calibrib liberation/LiberationSans-Bold",
    "DejaVuSans-Oblique.ttf": "ariali liberation/LiberationSans-Italic",
    "DejaVuSansMono.ttf": "consola cour liberation/LiberationMono-Regular",
    "DejaVuSerif.ttf": "georgia times liberation/LiberationSerif-Regular",
    "DejaVuSerif-Bold.ttf": "timesbd liberation/LiberationSerif-Bold",
}


def install_wheels() -> None:
    wheels = sorted((RECIPE / "wheels").glob("*.whl"))
    for wheel in wheels:
        trim(wheel)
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

    # pip marks each wheel that it is given as requested. `describe()` wants the user's own.
    added = [path.read_text(encoding="utf-8") for path in RECIPE.glob("added.txt")]
    unmarked = {project(wheel.name) for wheel in wheels} - set("".join(added).split())
    for name in ("purelib", "platlib"):
        for mark in Path(sysconfig.get_path(name)).glob("*.dist-info/REQUESTED"):
            if project(mark.parent.name) in unmarked:
                mark.unlink()


def project(file_name: str) -> str:
    return re.sub(r"[_.]+", "_", file_name.partition("-")[0]).lower()


def trim(wheel: Path) -> None:
    """Take LEFT_OUT off the wheel's index, so that pip never unpacks it."""
    with zipfile.ZipFile(wheel, "a") as archive:
        kept = [entry for entry in archive.filelist if not LEFT_OUT.match(entry.filename)]
        if len(kept) < len(archive.filelist):
            archive.filelist = kept
            archive.comment = b""  # a change that makes it write the index again


def add_user() -> None:
    if UID not in {entry.pw_uid for entry in pwd.getpwall()}:
        append("/etc/passwd", f"sandbox:x:{UID}:{UID}:sandbox:{HOME}:/bin/sh\n")
        append("/etc/group", f"sandbox:x:{UID}:\n")
    for folder in (HOME, Path("/workspace"), Path("/tmp")):
        folder.mkdir(parents=True, exist_ok=True)
    os.chown("/workspace", UID, UID)
    os.chmod("/tmp", 0o1777)
    # Code written for E2B, or for a hosted interpreter, looks for its files there.
    for alias in ("/home/user", "/mnt/data"):
        link(Path(alias), Path("/workspace"))


def link_what_the_base_lacks() -> None:
    if not shutil.which("python"):
        link(Path("/usr/local/bin/python"), Path(sys.executable))
    # Debian's Python, moved to /usr/local, puts pip and the like in /usr/local/local/bin.
    for script in Path(sysconfig.get_path("scripts")).glob("*"):
        if not shutil.which(script.name):
            link(Path("/usr/local/bin", script.name), script)
    if certifi := package_folder("certifi"):
        link(Path(os.environ["SSL_CERT_FILE"]), certifi / "cacert.pem")
    if sys.version_info < (3, 13):
        append(Path(sysconfig.get_path("purelib"), "cpu_count.pth"), CPU_COUNT_HOOK)


def add_commands() -> None:
    source, program = RECIPE / "commands.py", Path("/usr/local/libexec/kernelpool-commands")
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_bytes(f"#!{sys.executable} -I\n".encode() + source.read_bytes())
    program.chmod(0o755)
    for name in runpy.run_path(str(source))["COMMANDS"]:
        if name == "file" and not (package_folder("chardet") and package_folder("filetype")):
            continue
        if name == "free" or not shutil.which(name):
            link(Path("/usr/local/bin", name), program)


def keep_path_in_login_shells() -> None:
    """A base's profile may reset the PATH, and E2B's clients run every command by `bash -l`."""
    profile = Path("/etc/profile")
    if profile.is_file():
        before = b"kernelpool_path=$PATH\n"
        after = b'\nPATH="${kernelpool_path:+$kernelpool_path:}$PATH"; unset kernelpool_path\n'
        if not (text := profile.read_bytes()).startswith(before):
            profile.write_bytes(before + text + after)


def replace_time_zones() -> None:
    """Arrow and the C library look only here, and Debian 13 has no US/Eastern and the like."""
    zones = Path("/usr/share/zoneinfo")
    if tzdata := package_folder("tzdata"):
        if zones.is_dir() and not zones.is_symlink():
            shutil.rmtree(zones)
        link(zones, tzdata / "zoneinfo")


def link_fonts() -> None:
    for folder in filter(None, map(package_folder, FONT_PACKAGES)):
        for font in folder.rglob("*.tt[cf]"):
            # A variable font has its axes in its name: NotoSansThai[wdth,wght].ttf.
            name = re.sub(r"\[.*\]", "-Regular", font.name)
            link(
                FONTS / ("opentype" if font.suffix == ".ttc" else "truetype") / "noto" / name, font
            )


def link_usual_font_names() -> None:
    """After the font cache is made, which would list each of these again."""
    if matplotlib := package_folder("matplotlib"):
        for font in matplotlib.glob("mpl-data/fonts/ttf/DejaVu*.ttf"):
            link(FONTS / "truetype/dejavu" / font.name, font)
            for alias in FILE_ALIASES.get(font.name, "").split():
                link(FONTS / "truetype" / f"{alias}.ttf", font)
    for font in FONTS.glob("opentype/noto/NotoSansCJK*.ttc"):
        for alias in ("simhei.ttf", "SimHei.ttf", "msyh.ttc", "simsun.ttc", "malgun.ttf"):
            link(FONTS / "truetype" / alias, font)


def set_up_matplotlib() -> None:
    settings = Path(os.environ["MPLCONFIGDIR"])
    settings.mkdir(parents=True, exist_ok=True)
    matplotlib = package_folder("matplotlib")
    if matplotlib is None:
        return
    source = matplotlib / "font_manager.py"
    fallback = (RECIPE / "font_fallback.txt").read_text(encoding="utf-8")
    if fallback not in source.read_text(encoding="utf-8"):
        append(source, fallback)

    # The import writes the font cache.
    module = importlib.import_module("matplotlib.font_manager")
    fonts = module.fontManager.ttflist
    first_cjk = [font for font in fonts if font.name == CJK_FONT]
    if first_cjk:
        shutil.copyfile(RECIPE / "matplotlibrc", settings / "matplotlibrc")
    for family, aliases in FAMILY_ALIASES.items():
        faces = [font for font in fonts if font.name == family]
        if "CJK" in family:
            # Before 3.11, matplotlib sees only the first face of a collection.
            faces = faces or first_cjk
        if len(faces) == 1:
            # Listed as bold too, its one weight keeps bold titles from logging a miss.
            faces = [dataclasses.replace(faces[0], weight=weight) for weight in (400, 700)]
        listed = {font.name for font in fonts} - {family}
        for name in sorted({family, *aliases} - listed):
            wanted = (dataclasses.replace(face, name=name) for face in faces)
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
        "Installing the packages": (
            install_wheels,
            add_user,
            link_what_the_base_lacks,
            add_commands,
            keep_path_in_login_shells,
            replace_time_zones,
        ),
        "Making the font cache": (link_fonts, set_up_matplotlib, link_usual_font_names),
        "Compiling bytecode": (compile_bytecode,),
        "Saving the image": (harden,),
    }
    for title, functions in steps.items():
        # The host's progress display shows lines with this mark.
        print(f"==> {title}", flush=True)
        for function in functions:
            function()
    if not RECIPE.is_mount():
        shutil.rmtree(RECIPE)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # pip has said why, and a traceback would bury it.
        sys.exit(error.returncode)
