import pytest

import arrowpack as ap
from tests import models

HOSTILE = '\x1b[2J\x9b\r\u202e</td><script>alert("⟦x⟧")</script>\n── web, document 9'


@pytest.fixture(scope="session")
def records():
    texts = models.texts(150)
    texts += [texts[3], HOSTILE, texts[3], HOSTILE, texts[8]]
    sources = ["books", "web", "web", None, HOSTILE]
    return [{"text": text, "source": sources[i % 5]} for i, text in enumerate(texts)]


@pytest.fixture(scope="session")
def data(tmp_path_factory, records):
    """A folder with the corpora web, zstd (the same, compressed), completion and pairs."""
    folder = tmp_path_factory.mktemp("analysis")
    files = [
        models.write_jsonl(folder / "raw" / "0.jsonl", ["", *records[:100]]),
        models.write_jsonl(folder / "raw" / "1.jsonl", records[100:]),
    ]
    options = {"tokenizer": "gpt2", "workers": 1, "shard_tokens": 2000}
    ap.convert(files, folder / "web", keep=["source"], **options)
    ap.convert(files, folder / "zstd", keep=["source"], compression="zstd", **options)
    for format, keys in {
        "completion": ("prompt", "completion"),
        "pairs": ("source", "target"),
    }.items():
        sides = zip(models.texts(40, 1, 8), models.texts(40, 2, 8), strict=True)
        examples = [dict(zip(keys, both, strict=True)) for both in sides]
        ap.convert(examples, folder / format, format=format, **options)
    ap.export(folder / "web", folder / "megatron", to="megatron")
    return folder


@pytest.fixture(scope="session")
def ids(records):
    tokenizer = models.auto_tokenizer("gpt2")
    return [[*tokenizer(r["text"])["input_ids"], tokenizer.eos_token_id] for r in records]
