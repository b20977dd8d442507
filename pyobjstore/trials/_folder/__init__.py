"""The files of an experiment (docs/formats/experiments.md). Nothing here knows what a trial is.

layout.py       their names, and the lock
files.py        writing that survives a full disk
jsonl.py        lines that are appended, and may be cut short
checkpoints.py  the thread that saves checkpoints
mirror.py       the thread that copies the folder to sync_to
"""
