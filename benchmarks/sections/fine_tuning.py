from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.harness import Bench, require_equal
from benchmarks.page import Page, megabytes, timing
from benchmarks.sections.convert import race
from benchmarks.stand_in import of_documents, of_lengths


def run(bench: Bench, page: Page) -> None:
    page.text("## Fine-tuning")
    _best_fit(bench, page)
    contenders = {
        "arrowpack": ("ours", {"flags": ["--format=chat"]}),
        "datasets.map": ("datasets", {"chat": True}),
    }
    runs, tokens = race(bench, inputs.chats(bench), "SmolLM2", contenders, 3)
    page.text(
        "Chat conversion, whole processes, beside a batched `apply_chat_template` with its "
        "assistant mask. Ids and masks were equal."
    )
    page.race("50,000 conversations", runs, tokens)
    page.ratio(
        "Chat over datasets.map", 3, runs["datasets.map"]["seconds"] / runs["arrowpack"]["seconds"]
    )
    _pairs(bench, page)


def _best_fit(bench: Bench, page: Page) -> None:
    lengths = np.random.default_rng(0).lognormal(5.3, 0.9, 10**6).astype(int).clip(2, 2048)
    corpus = of_lengths(bench, "examples", lengths)
    shared = {"seq_len": 2048, "warm": inputs.corpus(bench)}
    runs = bench.race(
        {
            "arrowpack": ("ours.pack", shared | {"corpus": corpus, "overflow": "truncate"}),
            "trl": (
                "datasets.pack",
                {"parquet": sorted(corpus.glob("*.parquet")), "seq_len": 2048},
            ),
        },
        repeats=3,
    )
    require_equal({label: run["tokens"] for label, run in runs.items()})
    fill = {label: run["tokens"] / (2048 * run["rows"]) for label, run in runs.items()}
    added = {label: run["memory"] - run["imported"] for label, run in runs.items()}
    ours = runs["arrowpack"]
    page.text(
        f"Best fit of a million examples (log-normal, mean {lengths.mean():.0f} tokens) into rows "
        "of 2,048, beside trl's `pack_dataset` with its defaults. trl copies the tokens as it "
        "packs. arrowpack copies them as it serves, which for the whole epoch takes "
        f"{timing(ours, 'epoch')} s."
    )
    page.table(
        ["Packer", "Seconds", "Fill", "MB added"],
        [[k, timing(v), f"{fill[k]:.3%}", megabytes(added[k])] for k, v in runs.items()],
    )
    page.ratio("Best fit over trl", 20, runs["trl"]["seconds"] / ours["seconds"])
    met = fill["arrowpack"] >= max(fill["trl"], 0.999) and added["arrowpack"] < 200e6
    reached = f"{fill['arrowpack']:.3%}, {megabytes(added['arrowpack'])} MB"
    page.target("Its fill and memory", "99.9% and trl's, under 200 MB", reached, met)
    huge = bench.call("ours.pack", corpus=of_documents(bench, 10**8), overflow="split", **shared)
    page.text(
        f'With `overflow="split"`, a stand-in of 10^8 documents opens in {huge["seconds"]:.1f} s, '
        f"adds {megabytes(huge['memory'] - huge['imported'])} MB, and fills {huge['fill']:.3%} "
        "(one run)."
    )


def _pairs(bench: Bench, page: Page) -> None:
    def write(folder: Path) -> None:
        folder.mkdir()
        lines = [" ".join(text.split()) for text in inputs.paragraphs(bench, 58_000, 40, 90)]
        (folder / "train.source").write_text("\n".join(lines[::2]) + "\n")
        (folder / "train.target").write_text("\n".join(lines[1::2]) + "\n")

    folder = bench.pairs or inputs.made(bench, "pairs", write)
    shared = {"folder": folder, "tokenizer": inputs.tokenizer(bench, "T5"), "limit": 1024}
    jobs = {
        "arrowpack": ("ours.pack_pairs", shared),
        "The plain rule": ("plain.pack_pairs", shared),
    }
    runs = bench.race(jobs, repeats=1)
    require_equal({label: run["packs"] for label, run in runs.items()})
    page.text(
        "`pack-pairs` at 1,024 tokens with T5's tokenizer, after imports. The packs were equal."
    )
    page.race(folder.name, runs)
    page.ratio(
        "pack-pairs over the plain rule",
        5,
        runs["The plain rule"]["seconds"] / runs["arrowpack"]["seconds"],
    )
