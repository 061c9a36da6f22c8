"""Sizes at which 32 bits, or memory, would run out."""

import json
import subprocess
import sys

import numpy as np

import arrowpack as ap
from benchmarks.stand_in import repeat_shard
from tests.models import auto_tokenizer, write_jsonl


def test_offsets_are_exact_past_2_to_the_32_tokens(tmp_path):
    ids = np.random.default_rng(0).integers(50_000, size=3_000_001)
    records = [{"input_ids": part} for part in np.array_split(ids, 1000)]
    ap.convert(records, tmp_path / "one", tokenizer="gpt2", format="tokens", eos=False, workers=1)
    repeat_shard(tmp_path / "one", tmp_path / "many", 1500)
    corpus = ap.Corpus(tmp_path / "many")
    assert corpus.num_tokens == 1500 * len(ids) > 2**32
    assert corpus[-1].to_pylist() == records[-1]["input_ids"].tolist()
    dataset = ap.PackedDataset(corpus, 4096, shuffle=False)
    for sample in (2**31 // 4096 - 1, 2**32 // 4096, len(dataset) - 1):
        expected = ids[(sample * 4096 + np.arange(4096)) % len(ids)]
        assert dataset[sample]["input_ids"].tolist() == expected.tolist()
    assert sum(part.num_tokens for part in corpus.split(98, 2)) == corpus.num_tokens


def test_a_50_mb_document_converts_in_bounded_memory(tmp_path):
    sentence = " A heron waits by the quay, and the ferry hums."
    write_jsonl(tmp_path / "a.jsonl", [sentence * 1_100_000])
    ap.convert(iter(["To fill the cache."]), tmp_path / "first", tokenizer="gpt2")
    program = (
        "import arrowpack as ap, pathlib, re; ap.convert('a.jsonl', 'out', tokenizer='gpt2');"
        r"print(re.search(r'VmHWM:\s*(\d+)', pathlib.Path('/proc/self/status').read_text())[1])"
    )
    kibibytes = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    assert kibibytes < 2**20
    expected = np.r_[np.tile(auto_tokenizer("gpt2")(sentence)["input_ids"], 1_100_000), 50256]
    assert np.array_equal(ap.Corpus(tmp_path / "out")[0], expected)
