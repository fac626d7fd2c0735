"""A MkDocs hook that adds the README, the API reference, and the files of the repository that pages link to."""

import os
import re
from pathlib import Path

import reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PROJECT = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
# Code is matched first, so that what looks like a link inside it stays as it is.
CODE_OR_LINK = re.compile(r"(?s)```.*?```|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^)#\s]+)")
LANGUAGES = {".py": "python", ".pyi": "python", ".pyx": "cython", ".pxd": "cython", ".toml": "toml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    manual = [DOCS / file.src_uri for file in files.documentation_pages()]
    api = reference.pages()
    texts, pending = dict(api), [README, *PROJECT, *manual]
    while pending:
        path = pending.pop()
        if _uri(path) not in texts:
            texts[_uri(path)] = _relinked(path, pending) if path.suffix == ".md" else _listing(path)
    for uri, text in texts.items():
        if original := files.get_file_from_path(uri):
            files.remove(original)
        files.append(File.generated(config, uri, content=text))

    # The README's table gives the order. A page that it does not name goes last.
    contents = README.read_text(encoding="utf-8")
    manual.sort(key=lambda path: contents.rfind(f"](docs/{_uri(path)})") % (len(contents) + 1))
    config.nav = [
        {"Home": _uri(README)},
        {"Manual": list(map(_uri, manual))},
        {"API": list(api)},
        {"Project": list(map(_uri, PROJECT))},
    ]
    return files


def _uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return "index.md" if path == README else f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _relinked(page: Path, linked: list[Path]) -> str:
    """The page with links that work in the site. What it links to outside docs/ is added to `linked`."""

    def relink(match: re.Match[str]) -> str:
        target = (page.parent / (match["path"] or "")).resolve()
        if not match["path"] or not target.exists():  # MkDocs reports a missing target
            return match[0]
        if not target.is_relative_to(DOCS):
            linked.append(target)
        return f"]({os.path.relpath(_uri(target), Path(_uri(page)).parent)}"

    return CODE_OR_LINK.sub(relink, page.read_text(encoding="utf-8"))


def _listing(path: Path) -> str:
    """A page that shows a file, or the source files of a folder."""
    sources = sorted(file for file in path.iterdir() if file.suffix in LANGUAGES) if path.is_dir() else [path]
    blocks = [
        f"`{file.name}`\n\n````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text(encoding='utf-8')}````"
        for file in sources
    ]
    return "\n\n".join([f"# {path.relative_to(ROOT)}", *blocks])
