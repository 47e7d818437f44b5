"""Scoring tables: what `asynctriton score` and `asynctriton.ray` are made of.

A job (job.py) reads chunks of rows from a source (sources/), has an engine (engine.py, cluster.py)
run them through the model (scorer.py), and appends them (writers/) to a journal that survives a
crash (checkpoint.py).
"""
