"""``python -m lightning_debias`` is the ``lightning`` command."""

from lightning_debias.cli import main

if __name__ == "__main__":
    main()
