"""One module to each part of docs/performance.md. Each has `run(bench, page)`."""
