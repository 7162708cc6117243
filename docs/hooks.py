"""MkDocs hooks: the reference's generated parts, and links that leave docs/.

Links are written as paths in the repository, which is what GitHub needs. The site gets the Markdown
files of the repository's root as pages, and a copy of any other file that a page links to.
"""

import contextlib
import io
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
ROOT_PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
# A fenced block is matched only to be passed over.
LINK = re.compile(r"(?ms)^```.*?^```$|(?<=\]\()(?P<path>[\w./-]+)(?=[#)])")


def on_files(files, config):
    wanted = set(ROOT_PAGES)
    for page in [*ROOT_PAGES, *DOCS.glob("*.md")]:
        links = LINK.finditer(page.read_text(encoding="utf-8"))
        wanted |= {(page.parent / link["path"]).resolve() for link in links if link["path"]}
    for path in sorted(wanted):
        if path.is_file() and DOCS not in path.parents:
            files.append(File.generated(config, _in_site(path), abs_src_path=str(path)))


def on_page_markdown(markdown, page, config, files):
    folder = Path(page.file.abs_src_path).resolve().parent
    markdown = LINK.sub(
        lambda link: _in_site((folder / link["path"]).resolve()) if link["path"] else link[0],
        markdown,
    )
    for marker, write in {"<!-- settings -->": _settings, "<!-- commands -->": _commands}.items():
        if marker in markdown:
            markdown = markdown.replace(marker, write())
    return markdown


def _in_site(path):
    if DOCS in path.parents:
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    # A browser would download source code, where it shows text.
    return name if path.suffix in (".md", ".png", ".svg", ".json") else f"{name}.txt"


def _settings():
    from ee_control.control.settings import as_markdown

    return as_markdown()


def _commands():
    names = re.search("{(.*?)}", _help())[1].split(",")
    return "\n".join(f"### ee-control {name}\n\n```\n{_help(name)}```\n" for name in names)


def _help(*words):
    from ee_control.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return text.getvalue()


class SharedDescriptions(griffe.Extension):
    """Keeps ``device, dtype: ...`` as one entry, which griffe would read as a name and a type."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?m)(?<=^    )\w+(, \w+)+(?=:)",
                lambda names: names[0].replace(" ", "\N{NO-BREAK SPACE}"),
                obj.docstring.value,
            )
