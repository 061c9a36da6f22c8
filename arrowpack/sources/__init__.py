"""From files, URLs and iterables to records."""
