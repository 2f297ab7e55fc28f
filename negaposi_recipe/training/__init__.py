"""The training engine, loop and callbacks."""
