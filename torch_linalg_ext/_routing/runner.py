"""`python -m torch_linalg_ext run`: runs a script or a module under `enable`, as Python would run it."""

import argparse
import atexit
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from .enable import enable
from .report import report

USAGE = "python -m torch_linalg_ext run [--report] (script.py | -m module) [args ...]"


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options, and the program's arguments, which argparse must not see: it would drop a `--`."""
    parser = argparse.ArgumentParser(
        "python -m torch_linalg_ext run",
        USAGE,
        "Runs a program with torch's linear algebra routed to torch_linalg_ext.",
        allow_abbrev=False,
    )
    parser.add_argument("--report", action="store_true", help="at exit, list the calls on standard error")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module; what follows it is its own")
    count = next((i + 1 for i, word in enumerate(words) if not word.startswith("-")), len(words))
    options = parser.parse_args(words[:count])
    if not options.is_module and not os.path.exists(options.program):
        parser.error(f"there is no file {options.program!r}")
    return options, list(words[count:])


def _print_at_exit() -> None:
    """At exit, so that the program's threads and its own exit handlers are counted too."""
    calls = report().__enter__()
    atexit.register(lambda: print(calls, file=sys.stderr))


def run(words: Sequence[str]) -> None:
    """The program's `SystemExit`, or any other exception, passes through."""
    options, arguments = _parse(words)
    if options.report:
        _print_at_exit()
    enable()
    sys.argv = [options.program, *arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    elif os.path.isdir(options.program) or options.program.endswith((".zip", ".pyz", ".pyc")):
        runpy.run_path(options.program, run_name="__main__")
    else:
        _run_script(Path(options.program))


def _run_script(path: Path) -> None:
    # runpy would put our own __main__ back when the script's last line has run, but its threads and
    # exit handlers may still need the script's, to pickle its classes for instance.
    code = compile(path.read_bytes(), os.path.abspath(path), "exec", dont_inherit=True)
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(path.resolve().parent)
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = code.co_filename
    exec(code, vars(main))
