"""Runs a model's instances in processes of their own.

The server keeps the real jobs, and checks every answer. The worker runs the usual executors on
stand-ins for them.
"""
