"""Join short source and target lines into longer pairs, up to a token limit."""

import argparse

from arrowpack.compat import seq2seq


def configure(parser: argparse.ArgumentParser) -> None:
    seq2seq.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    seq2seq.run_flags(args)
