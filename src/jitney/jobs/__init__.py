"""Jobs: a model is applied to the rows of files, in a run that can be resumed, sharded and spread over a cluster.

`task.py` says what a verb supplies, and `run.py` is the place to start reading.
"""
