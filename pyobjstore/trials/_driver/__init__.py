"""What happens in the process that called run(), all on one thread.

loop.py         takes configs from the search, gives trials to workers, and minds the time
attempts.py     a trial on a worker: its start, its messages and what comes of its end
roster.py       the unfinished trials, and which of them wait for a worker
live.py         one such trial
crew.py         the workers: starting, idle or busy
generations.py  the meetings of a Population
clerk.py        keeps records, checkpoint files, display and observers in step
records.py      the writing half of the experiment's folder; _reading.py is the other
observers.py    the user's callbacks, and TensorBoard
progress.py     the display, and warnings
signals.py      Ctrl-C and SIGTERM
"""
