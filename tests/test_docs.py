"""Every `python` block in the README and the docs runs, and every link leads somewhere."""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import arrowpack as ap
from tests.models import SMOL, conversations, texts, write_jsonl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "raw").mkdir()
    for part in range(2):
        records = [
            {"text": text, "meta": {"source": "web" if i % 3 else "books"}}
            for i, text in enumerate(texts(300, seed=part))
        ]
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        (folder / f"raw/{part}.jsonl.zst").write_bytes(pa.compress(lines, "zstd"))
    chat = write_jsonl(folder / "chat.jsonl", conversations(100))
    ap.convert(folder / "raw", folder / "data/web", tokenizer="gpt2", keep="meta.source")
    ap.convert(iter(texts(300, seed=9)), folder / "data/code", tokenizer="gpt2")
    ap.convert(chat, folder / "data/chat", tokenizer=SMOL, format="chat")
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "work"))
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)
    assert names.keys() - {"__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
