import argparse
import logging
import random
from functools import cache

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from arrowpack.cli import pack_pairs
from arrowpack.compat import seq2seq
from arrowpack.compat.seq2seq import pack_data_dir, pack_examples, packer_cli
from arrowpack.errors import InputError, OptionError

T5, BART = "google-t5/t5-small", "facebook/bart-large-cnn"
WORDS = ["a", "the", "unbelievably", "Straße", "it's", "'s", "12", "日本", ".", "</s>", "<mask>"]
WORDS += ["", " ", "\t", "\u200b", "\u0301", "\u00a0", "<|endoftext|>"]
auto = cache(AutoTokenizer.from_pretrained)


def plain_rule(tok, sources, targets, limit):
    packs = [(sources[0], targets[0])]
    for source, target in zip(sources[1:], targets[1:], strict=True):
        joined = (packs[-1][0] + " " + source, packs[-1][1] + " " + target)
        if any(len(tok(side).input_ids) > limit for side in joined):
            packs.append((source, target))
        else:
            packs[-1] = joined
    return [source for source, _ in packs], [target for _, target in packs]


def random_lines(rng, words, count):
    return [" ".join(rng.choices(words, k=rng.choice([0, 1, 1, 3, 12]))) for _ in range(count)]


@pytest.mark.parametrize("name", [T5, BART, "gpt2"])
def test_packs_equal_the_plain_rule_on_awkward_text(name):
    rng = random.Random(0)
    for limit in (1, 4, 9, 16, 30, 64, 128):
        sides = random_lines(rng, WORDS, 100), random_lines(rng, WORDS, 100)
        assert pack_examples(auto(name), *sides, limit) == plain_rule(auto(name), *sides, limit)


@pytest.mark.parametrize("name", [T5, BART])
def test_a_name_and_a_copied_tokenizer_pack_as_the_loaded_one_does(name, monkeypatch):
    rng = random.Random(1)
    sides = random_lines(rng, WORDS, 100), random_lines(rng, WORDS, 100)
    monkeypatch.setattr(seq2seq, "_WORTH_A_COPY", 0)
    tok = name if name == T5 else auto(name)
    assert pack_examples(tok, *sides, 30) == plain_rule(auto(name), *sides, 30)


def test_packs_equal_the_plain_rule_when_tokens_span_several_words(caplog):
    rng = random.Random(2)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False)
    backend.train_from_iterator(random_lines(rng, "ab", 500), trainer)
    tok = PreTrainedTokenizerFast(tokenizer_object=backend)
    with caplog.at_level(logging.INFO):
        for limit in range(2, 14):
            sides = random_lines(rng, "ab", 60), random_lines(rng, "ab", 60)
            assert pack_examples(tok, *sides, limit) == plain_rule(tok, *sides, limit)
    assert "do not add up" in caplog.text


def test_text_is_tokenized_a_few_times_however_long_the_packs():
    seen = []

    def tok(texts, **options):
        seen.extend(texts)
        return auto("gpt2")(texts, **options)

    lines = [f"Sentence number {n} is short." for n in range(600)]
    assert " ".join(pack_examples(tok, lines, lines)[0]) == " ".join(lines)
    assert len("".join(seen)) < 4 * len("".join(lines + lines))


def test_an_overlong_pair_stands_alone_and_an_empty_one_is_kept():
    long = "word " * 20
    packed = pack_examples(auto("gpt2"), ["a", "b", long, ""], ["c", "d", "e", "f"], 8)
    assert packed == (["a b", long, ""], ["c d", "e", "f"])
    assert pack_examples(auto("gpt2"), [], []) == ([], [])


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "train.source").write_bytes("one\r\ntwo\u2028too \r\nthree\r\n".encode())
    (folder / "train.target").write_bytes(b"eins\nzwei\n" + b"drei " * 200)
    for name in ("val.source", "val.target", "test.source", "test.target"):
        (folder / name).write_bytes(name.encode() + b" \r\n")
    return folder


def command(argv):
    parser = argparse.ArgumentParser()
    pack_pairs.configure(parser)
    pack_pairs.run(parser.parse_args(argv[1:]))


@pytest.mark.parametrize("run", [command, lambda argv: packer_cli()])
def test_train_is_packed_and_the_other_splits_are_copied(run, data, tmp_path, capsys, monkeypatch):
    out = tmp_path / "new" / "out"
    argv = ["pack", "--tok_name", T5, "--data_dir", str(data), "--save_path", str(out)]
    monkeypatch.setattr("sys.argv", argv)
    run(argv)
    assert capsys.readouterr().out == "packed train split from 3 examples -> 2.\n"
    assert (out / "train.source").read_bytes().decode() == "one two\u2028too\nthree"
    assert (out / "train.target").read_text() == "eins zwei\n" + " ".join(["drei"] * 200)
    assert sorted(p.name for p in out.iterdir()) == sorted(p.name for p in data.iterdir())
    for copy in [*out.glob("val.*"), *out.glob("test.*")]:
        assert copy.read_bytes() == (data / copy.name).read_bytes()


def test_no_input_is_overwritten(data, tmp_path):
    before = (data / "train.source").read_bytes()
    (tmp_path / "link").symlink_to(data)
    with pytest.raises(OptionError, match="one of the inputs"):
        pack_data_dir(auto("gpt2"), data, 128, tmp_path / "link")
    assert (data / "train.source").read_bytes() == before


@pytest.mark.parametrize(
    ("target", "message"),
    [(b"a\nb\n", "3 lines and train.target has 2"), (b"a\n\xff\nc", "line 2"), (None, "must hold")],
)
def test_bad_files_are_named_and_nothing_is_written(data, tmp_path, target, message):
    (data / "train.target").unlink()
    if target:
        (data / "train.target").write_bytes(target)
    with pytest.raises(InputError, match=message):
        pack_data_dir(auto("gpt2"), data, 128, tmp_path / "out")
    assert not (tmp_path / "out").exists()
