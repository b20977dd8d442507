"""The files of an experiment (docs/formats/experiments.md). Nothing here knows what a trial is.

layout.py       their names
lock.py         one run at a time
files.py        writing that survives a full disk
jsonl.py        lines that are appended, and may be cut short
checkpoints.py  the thread that saves checkpoints, and loading the latest
homes.py        bytes that checkpoints share, saved once
requests.py     how another process asks a running experiment to stop or add a trial
mirror.py       the thread that copies the folder to sync_to
uploads.py      checkpoints that a cluster's nodes write to sync_to themselves
"""
