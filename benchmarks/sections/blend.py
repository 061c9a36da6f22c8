import json
from pathlib import Path

import arrowpack as ap
from benchmarks import inputs
from benchmarks.harness import Bench
from benchmarks.page import Page
from benchmarks.sections.load import exported, rate


def run(bench: Bench, page: Page) -> None:
    def convert(folder: Path) -> None:
        lines, tokenizer = inputs.lines(bench), inputs.tokenizer(bench, "gpt2")
        for index in range(100):
            ap.convert(map(json.loads, lines[index::100]), folder / str(index), tokenizer=tokenizer)

    corpus, hundred = inputs.corpus(bench), inputs.made(bench, "hundred", convert)
    shared = {"flat": f"{exported(bench, corpus)}.bin", "shape": [8, 2048]}
    jobs = {
        "One source": ("ours.load", shared | {"corpus": corpus}),
        "100 sources": ("ours.load_blend", shared | {"folder": hundred}),
    }
    runs = bench.race(jobs, cores=1)
    page.text("The same text as one corpus, and as a weighted blend of 100:")
    page.table(["8 × 2048", "M tokens/s"], [[label, rate(run)] for label, run in runs.items()])
    page.ratio(
        "100 sources over one", 0.5, runs["100 sources"]["rate"] / runs["One source"]["rate"]
    )
