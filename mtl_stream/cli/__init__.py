"""The `mtl-stream` command. Nothing numerical is imported until the arguments are read."""

import os
import sys
import warnings
from collections.abc import Sequence

from mtl_stream.cli.console import note, show_warning
from mtl_stream.cli.parser import build_parser
from mtl_stream.errors import MtlError

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        from mtl_stream.cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            commands.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        note("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (MtlError, OSError) as error:
        note(f"error: {error}")
        return 1
    return 0
