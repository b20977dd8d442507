"""What happens in a worker process. It needs nothing but a channel, so it is the same under every engine.

loop.py        takes one attempt after another from the driver
attempt.py     loads a trainable and its data, and runs it
ranks.py       starts the processes of a trial that has several, and speaks for them
objective.py   gives Optuna's objective(trial) a trial that lives in the driver
trainables.py  calls a function, or steps a class
output.py      sends what it prints to the trial's log

The calls that a trainable makes are in _session.py.
"""
