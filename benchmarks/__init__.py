"""Speed and memory measurements. Run them from the project's root with `python -m`."""
