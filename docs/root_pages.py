"""A hook of MkDocs that makes the README and CONTRIBUTING.md pages of the site."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files, config):
    for name, page in PAGES.items():
        # On the site, these pages stand inside the folder that their links start with.
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
