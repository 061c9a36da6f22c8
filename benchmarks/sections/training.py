import json
import os
import statistics
import subprocess
import sys

from benchmarks import inputs, object_store
from benchmarks.harness import ROOT, Bench
from benchmarks.page import Page


def run(bench: Bench, page: Page) -> None:
    corpus = inputs.corpus(bench)
    found = [
        object_store.measure(corpus, bench.scratch("s3")) for _ in range(min(bench.repeats, 3))
    ]
    rates = sorted(each["tokens_per_second"] / 1e6 for each in found)
    rate, over = statistics.median(rates), max(each["fetched_over_used"] for each in found)
    first = statistics.median(each["seconds_to_first_batch"] for each in found)
    page.text("## Training")
    page.text(
        f"From {found[0]['server']} on loopback, behind a proxy that adds 30 ms to each request, a "
        f"rank reads {rate:.2f}M tokens a second ({rates[0]:.2f} to {rates[-1]:.2f}) at length "
        f"4,096, and has its first batch in {first:.2f} s. Server, proxy and rank share the cores. "
        "The batches equal the local ones."
    )
    reached = f"{rate:.2f}M tokens/s, {over:.2f}× the bytes"
    page.target(
        "From S3, 30 ms a request", "1M tokens/s, 2× the bytes", reached, rate >= 1 and over <= 2
    )

    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    command += ["--master-addr=127.0.0.1", "--nproc-per-node=2", f"{ROOT}/scripts/train_llama.py"]
    command += [f"--model-config={ROOT}/scripts/tiny_llama.json", f"--data={corpus}", "--steps=20"]
    command += ["--seq-len=256", "--global-batch=4", f"--output={bench.scratch('run')}"]
    lines = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    logs = [json.loads(line) for line in lines.splitlines() if "loader_share" in line]
    share = statistics.mean(log["loader_share"] for log in logs[1:])
    page.text(
        "In `scripts/train_llama.py` with the tiny model on two CPU ranks, the loader takes "
        f"{share:.2%} of a step, as the mean of 19 steps. The first, which loads the kernels, is "
        f"apart: {logs[0]['loader_share']:.1%}."
    )
    page.target("The loader's share of a step", "under 1%", f"{share:.2%}", share < 0.01)
