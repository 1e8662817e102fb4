"""What `make docs` needs beyond the stock plugins. mkdocs.yml loads it."""

import inspect
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./\.\./([^)#]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give a page to each file outside docs/ that a page links to, such as an example."""
    linked: set[str] = set()
    for page in files.documentation_pages():
        linked.update(OUTSIDE.findall(page.content_string))
    for name in sorted(linked):
        text = (ROOT / name).read_text(encoding="utf-8")
        if name.endswith(".md"):
            text = text.replace("](docs/", "](../")
        else:
            code = f"````{Path(name).suffix[1:]}\n{text}````"
            text = f"---\nsearch: {{exclude: true}}\n---\n# {name}\n{code}"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"source/{name}.md", content=text, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(r"](../source/\1.md", markdown)


class RuntimeDocstrings(griffe.Extension):
    """The blocking classes get their methods' docstrings on import, from their asyncio twins."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.path.startswith("kernelpool.sync."):
            return
        for name, member in cls.members.items():
            if not name.startswith("_") and not member.docstring:
                text = inspect.getdoc(griffe.dynamic_import(member.path))
                member.docstring = griffe.Docstring(text or "", parent=member, parser="google")
