"""Refusing the ways in which a framework would use our objects wrongly without a sign.

None of these frameworks tells an object who is using it, so this looks at the calling module. If a
framework moves that code, the refusal lapses and nothing else changes.
"""

import sys

from arrowpack.errors import OptionError

LIGHTNING = ("lightning.", "pytorch_lightning.")


def refuse_if_called_from(modules: tuple[str, ...], message: str) -> None:
    """Raise if the function that calls this was itself called from one of these modules."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith(modules):
        raise OptionError(message)
