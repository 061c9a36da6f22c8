"""From inputs to a sealed corpus: plan tasks, run each, commit."""
