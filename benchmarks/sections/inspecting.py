import arrowpack as ap
from benchmarks import inputs
from benchmarks.harness import Bench
from benchmarks.page import Page, megabytes, timing
from benchmarks.stand_in import SHARD_DOCUMENTS, of_documents


def run(bench: Bench, page: Page) -> None:
    corpus, large = inputs.corpus(bench), of_documents(bench, 3 * SHARD_DOCUMENTS)
    runs = bench.race(
        {
            "Lengths of 10^8 documents": (
                "ours.stats",
                {"corpus": of_documents(bench, 10**8), "tokens": False},
            ),
            "Token pass, the text": ("ours.stats", {"corpus": corpus, "tokens": True}),
            "Token pass, 600M tokens": ("ours.stats", {"corpus": large, "tokens": True}),
        },
        repeats=3,
    )
    page.text("## Inspecting")
    page.table(
        ["`stats`", "Seconds", "Peak MB"],
        [[k, timing(v), megabytes(v["memory"])] for k, v in runs.items()],
    )
    lengths, tokens, _ = (run["seconds"] for run in runs.values())
    page.target("Length statistics, 10^8 documents", "seconds", f"{lengths:.1f} s", lengths < 10)
    rate = ap.Corpus(corpus).num_tokens / tokens
    page.target("The token pass", "50M tokens/s", f"{rate / 1e6:.0f}M tokens/s", rate >= 50e6)

    (found,) = bench.race({"": ("ours.plan_and_show", {"corpus": corpus})}, repeats=3).values()
    page.table(
        ["Seconds", "Step 10", "Step 10^9"],
        [
            [f"`{job}`", *(timing(found, f"{job} {step}") for step in (10, 10**9))]
            for job in ("plan", "show")
        ],
    )
