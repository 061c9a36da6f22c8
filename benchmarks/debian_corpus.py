"""The benchmarks' text: 221 MB of prose, code and manuals in five languages, from Debian 12."""

import gzip
import json
import random
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PACKAGES = (
    *("dict-gcide", "golang-1.19-src", "libpython3.11-testsuite", "linux-doc-6.1", "perl-doc"),
    *("manpages-de", "manpages-ja", "manpages-ru", "manpages-zh", "python3.11-doc"),
)
# The first pattern that a path matches gives its shelf and its source.
SOURCES = {
    r"/gcide\.dict\.dz$": (0, "dictionary"),
    r"/linux-doc.*/translations/.*\.rst\.gz$": (2, "kernel"),
    r"/linux-doc.*\.rst\.gz$": (0, "kernel"),
    r"python3\.11.*\.rst\.txt$": (0, "python-manual"),
    r"\.pod$": (0, "perl-manual"),
    r"/man/(de|ja|ru|zh).*\.gz$": (2, "man"),
    r"\.py$": (1, "py"),
    r"\.go$": (1, "go"),
}


def build(path: Path) -> Path:
    if path.exists():
        return path
    if not shutil.which("apt-get"):
        raise SystemExit("The usual corpus is built with apt-get. Here, pass --text FILE.")
    found = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, f"{folder}/files"], check=True)
        for file in sorted(Path(folder, "files").rglob("*")):
            kind = next(
                (k for pattern, k in SOURCES.items() if re.search(pattern, str(file))), None
            )
            if kind and file.is_file() and not file.is_symlink():
                found += [(*kind, text) for text in _texts(file) if text.strip()]
    found.sort(key=lambda entry: entry[0])
    random.Random(1).shuffle(found)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    with draft.open("w", encoding="utf-8") as out:
        for _, source, text in found:
            print(
                json.dumps({"text": text, "meta": {"source": source}}, ensure_ascii=False), file=out
            )
    return draft.rename(path)


def _texts(file: Path) -> Iterator[str]:
    content = file.read_bytes()
    if file.suffix in (".gz", ".dz"):
        content = gzip.decompress(content)
    if file.suffix == ".dz":  # One large dictionary, cut into documents of a few entries.
        entries, sizes, at = content.decode("latin-1").split("\n\n"), random.Random(0), 0
        while at < len(entries):
            yield "\n\n".join(entries[at : (at := at + sizes.randint(1, 24))])
    elif (text := content.decode(errors="ignore")).encode() == content:
        yield text
