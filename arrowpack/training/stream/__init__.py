"""Streams: sources are read in buffers, cut into strands of rows, and merged lane by lane."""
