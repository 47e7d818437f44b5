"""Runs `backend: "python"` folders, on our own `triton_python_backend_utils`."""
