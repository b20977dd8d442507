"""Where workers run. An engine places them and carries their messages, and decides nothing about trials.

interface.py  what the driver needs of one, and the rules that it must keep
resources.py  requests and totals, and how many trials fit
gpus.py       this machine's devices
local.py      this machine
inline.py     this process, for a debugger
ray/          a Ray cluster
"""
