"""Adds to the MkDocs site what lives outside `docs/`: READMEs, scripts and the API reference."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parent.parent
_PACKAGE = griffe.load("keras_capsules", search_paths=[_ROOT])
_MODULES = [name for name in map(str, _PACKAGE.exports or ()) if name.islower()]


class DoctestSections(griffe.Extension):
    """Griffe shows a doctest as code only under the plural heading."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def on_config(config: Any) -> None:
    config.nav.append({"API reference": [f"api/{name}.md" for name in _MODULES]})


def on_files(files: Files, config: Any) -> None:
    outside = [
        *_ROOT.glob("examples/*.*"),
        *_ROOT.glob("export/*.*"),
        *_ROOT.glob("export/cortex_m/*"),
    ]
    sources = {path.relative_to(_ROOT).as_posix(): path for path in outside}
    for name, path in {
        "index.md": _ROOT / "README.md",
        "LICENSE.txt": _ROOT / "LICENSE",
        **sources,
    }.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    for name in _MODULES:
        files.append(File.generated(config, f"api/{name}.md", content=_reference(name)))


def on_page_markdown(markdown: str, page: Any, **kwargs: Any) -> str:
    """Links are written for the repository, where `docs/` is a folder and not the top."""
    if page.file.src_uri == "index.md":
        return markdown.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")
    return re.sub(r"]\(((?:\.\./)*)\.\./(examples/|export/)", r"](\1\2", markdown).replace(
        "](../docs/", "](../"
    )


def _reference(name: str) -> str:
    module = _PACKAGE[name]
    entries = (f"::: keras_capsules.{name}.{each}" for each in module.exports)
    return "\n\n".join([f"# kc.{name}", module.docstring.value, *entries])
