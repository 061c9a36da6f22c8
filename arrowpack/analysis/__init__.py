"""Questions about corpora and runs: statistics, plans and the text behind a step."""
