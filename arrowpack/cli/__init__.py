"""The command line: one file a command, with flags in, one library call, and output."""
