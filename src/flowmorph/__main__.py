"""The entry point of `python -m flowmorph`."""

from flowmorph.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
