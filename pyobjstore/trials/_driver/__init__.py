"""What happens in the process that called run(), all on one thread.

loop.py         takes each trial from its search to its end, and answers the workers
live.py         a trial that has yet to finish
crew.py         the workers: starting, idle or busy
generations.py  the meetings of a Population
keeper.py       keeps records, checkpoint files and display in step
records.py      the writing half of the experiment's folder; _reading.py is the other
progress.py     the display, and warnings
signals.py      Ctrl-C and SIGTERM
"""
