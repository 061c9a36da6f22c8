from pathlib import Path

import arrowpack as ap
from benchmarks import inputs
from benchmarks.harness import Bench, Runs
from benchmarks.page import Page, megabytes

STORES = {"litdata": "litdata", "mosaicml-streaming": "mosaic", "datasets": "datasets"}
LIMIT, MEMMAP, MEGATRON = "Sequential copy (the limit)", "numpy memmap", "megatron-core"
TUNED = "numpy memmap, tuned"


def rate(runs: Runs) -> str:
    low, high = runs.spread("rate")
    return f"{runs['rate'] / 1e6:,.1f} ({low / 1e6:,.1f} to {high / 1e6:,.1f})"


def exported(bench: Bench, corpus: Path) -> str:
    def write(folder: Path) -> None:
        folder.mkdir()
        ap.export(ap.Corpus(corpus), folder / "data", to="megatron")

    return f"{inputs.made(bench, f'{corpus.name}-megatron', write)}/data"


def run(bench: Bench, page: Page) -> None:
    corpus = inputs.corpus(bench)
    prefix = exported(bench, corpus)
    flat = f"{prefix}.bin"
    page.text("## Loading")
    page.text(
        "One core, a warm page cache, shuffled, timed after a warm-up. Each loader's first row "
        "was found in the corpus. arrowpack and megatron-core (dense mask off) pack as they go "
        "and give four tensors. The others give only inputs and targets, and all but the memmap "
        "read samples that were packed beforehand for this length."
    )
    for shape in ([8, 2048], [32, 4096]):
        name, shared = f"{shape[0]} × {shape[1]}", {"flat": flat, "shape": shape}
        jobs = {
            "arrowpack": ("ours.load", shared | {"corpus": corpus}),
            LIMIT: ("plain.sequential_copy", shared),
            MEMMAP: ("plain.memmap_windows", shared),
            TUNED: ("plain.memmap_windows", shared | {"tuned": True}),
            MEGATRON: (
                "megatron.load",
                shared | {"prefix": prefix, "output": bench.scratch("index")},
            ),
        }
        for label, module in STORES.items():

            def store(folder: Path, module: str = module, seq_len: int = shape[1]) -> None:
                bench.call(f"{module}.store_rows", flat=flat, seq_len=seq_len, folder=folder)

            folder = inputs.made(bench, f"{module}-{shape[1]}", store)
            jobs[label] = (f"{module}.load", shared | {"folder": folder})
        runs = bench.race(jobs, cores=1, repeats=3)
        ours = runs["arrowpack"]["rate"]
        rows = [
            [k, rate(v), f"{ours / v['rate']:.2f}", megabytes(v["memory"])] for k, v in runs.items()
        ]
        page.table([name, "M tokens/s", "Ours over it", "Peak MB"], rows)
        page.ratio(f"Loader, {name}, over the sequential copy", 0.6, ours / runs[LIMIT]["rate"])
        best = max(runs[label]["rate"] for label in (MEGATRON, *STORES))
        page.ratio(f"Loader, {name}, over the best library", 1, ours / best)
        if shape[0] == 8:
            page.ratio(f"Loader, {name}, over megatron-core", 30, ours / runs[MEGATRON]["rate"])
            for label in (MEMMAP, TUNED):
                page.ratio(f"Loader, {name}, over {label}", 1, ours / runs[label]["rate"])
            page.charts[f"Load {name} on one core (M tokens/s)"] = {
                label: runs[label]["rate"] / 1e6
                for label in ("arrowpack", TUNED, MEMMAP, *STORES, MEGATRON)
            }

    def convert(path: Path) -> None:
        ap.convert(inputs.tenfold(bench), path, tokenizer=inputs.tokenizer(bench, "gpt2"))

    large = inputs.made(bench, "large", convert)
    shared = {"shape": [8, 2048], "tokens": 20_000_000}
    cold = {"prefix": exported(bench, large), "output": bench.scratch("index")}
    runs = bench.race(
        {
            "arrowpack": ("ours.load_cold", shared | {"corpus": large, "warm": corpus}),
            MEGATRON: ("megatron.load_cold", shared | cold),
        },
        repeats=3,
    )
    page.text(
        "With the files dropped from the page cache, the first 20M tokens of a corpus ten times as "
        "large. A virtual machine's host may still cache them."
    )
    page.race("Cold, 8 × 2048", runs, shared["tokens"])
    page.ratio(
        "Cold loader over megatron-core",
        1,
        runs[MEGATRON]["seconds"] / runs["arrowpack"]["seconds"],
    )
