"""Run the `lale-orbis` command as `python -m lale_orbis`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
