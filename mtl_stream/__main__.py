"""`python -m mtl_stream` is the `mtl-stream` command."""

import sys

from mtl_stream.cli import main

if __name__ == "__main__":
    sys.exit(main())
