"""Triton's core library: finding it, calling it off the request path, and reading its log."""
