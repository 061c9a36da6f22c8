"""`python -m arrowpack` is the `arrowpack` command."""

import sys

from arrowpack.cli.main import main

sys.exit(main())
