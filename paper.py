"""Makes one of the papers' tables; `--help` lists its flags."""

import sys

from captioner.cli.main import main

if __name__ == "__main__":
    main(["paper", *sys.argv[1:]])
