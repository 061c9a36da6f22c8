"""From corpora and streams to batches. torch starts here."""
