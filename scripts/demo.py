"""Convert Python's own library source into a corpus, and watch a small model's loss fall."""

import argparse
import json
import logging
import sysconfig
import tempfile
import time
from pathlib import Path

import arrowpack as ap


def write_raw(path: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    with path.open("w", encoding="utf-8") as raw:
        for file in sorted(library.rglob("*.py")):
            name = file.relative_to(library)
            if not {"site-packages", "dist-packages", "test", "tests"} & set(name.parts):
                text = file.read_text(encoding="utf-8", errors="replace")
                raw.write(json.dumps({"text": text, "module": name.as_posix()}) + "\n")


def train(corpus: ap.Corpus, steps: int, seconds: float) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50304, num_hidden_layers=2, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    loader = ap.Loader(ap.PackedDataset(corpus, seq_len=32), batch_size=4, steps=steps)

    losses, began = [], time.monotonic()
    for step, batch in enumerate(loader):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        is_last = step == steps - 1 or time.monotonic() - began > seconds
        if step % 20 == 0 or is_last:
            mean, losses = sum(losses) / len(losses), []
            print(f"step {step:4}  loss {mean:5.2f}  {'#' * round(5 * mean)}", flush=True)
        if is_last:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=30, help="stop training after this long")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("arrowpack.summary").setLevel(logging.INFO)

    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "library.jsonl")
        write_raw(raw)
        output = Path(folder, "corpus")
        corpus = ap.convert(raw, output, tokenizer="gpt2", keep="module", progress=True)
        longest = ap.scan(corpus).select("module", "num_tokens").sort("num_tokens").tail(3)
        print(f"The files that train are Parquet. Their longest documents:\n{longest.collect()}")
        train(corpus, args.steps, args.seconds)


if __name__ == "__main__":
    main()
