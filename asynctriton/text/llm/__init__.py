"""The parts of `asynctriton.text.generator`."""
