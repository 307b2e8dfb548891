"""`python -m dejavla` is the `dejavla` command."""

from dejavla.cli import main

if __name__ == "__main__":
    main()
