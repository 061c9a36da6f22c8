"""The names, signatures and flags that every later release must keep.

`public_surface.txt` may gain lines, and an entry may gain optional keywords. Nothing may leave it.
After adding to the surface, write it again with `python -m tests.test_public_surface`.
"""

import argparse
import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import arrowpack as ap
from arrowpack.cli.main import COMMANDS

RECORDED = Path(__file__).with_name("public_surface.txt")
MODULES = ["arrowpack"] + [
    f"arrowpack.compat.{name}" for name in ("packtron", "resumable", "seq2seq", "trainer", "trl")
]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("arrowpack")]
    names = {name for base in own for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name == "__init__")


def surface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{'' if inspect.isclass(value) else signature(value)}"
            for member in members(value) if inspect.isclass(value) else ():
                found = getattr(value, member)
                shape = signature(found) if inspect.isfunction(found) else ""
                yield f"{module.__name__}.{name}.{member}{shape}"
    for command, (module, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"arrowpack.cli.{module}").configure(parser)
        flags = [flag for action in parser._actions for flag in action.option_strings]
        yield " ".join(["arrowpack", command, *flags])


def test_the_surface_is_the_recorded_one():
    assert list(surface()) == RECORDED.read_text().splitlines()


def test_each_flag_of_convert_is_a_keyword_of_the_same_name():
    parser = argparse.ArgumentParser(add_help=False)
    import_module("arrowpack.cli.convert").configure(parser)
    keywords = inspect.signature(ap.convert).parameters.keys()
    assert {action.dest for action in parser._actions} == keywords - {"storage_options"}


def test_the_reference_names_every_public_name_and_command():
    reference = (Path(__file__).parent.parent / "docs/reference.md").read_text()
    assert [name for name in [*ap.__all__, *COMMANDS] if f"`{name}" not in reference] == []


def test_importing_and_asking_for_help_load_neither_torch_nor_transformers():
    program = (
        "import contextlib, io, sys\n"
        "from arrowpack.cli.main import COMMANDS, main\n"
        "for command in [[], *([name] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):\n"
        "        main([*command, '--help'])\n"
        "print([name for name in ('torch', 'transformers', 'numba') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


if __name__ == "__main__":
    RECORDED.write_text("\n".join(surface()) + "\n")
