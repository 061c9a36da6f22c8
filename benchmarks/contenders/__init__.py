"""One module to each tool, run in that tool's own environment. A function is one timed job."""
