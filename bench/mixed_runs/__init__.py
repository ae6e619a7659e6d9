"""The training runs that mixed.py compares."""
