"""A simulated network that drives the origin's real choice of sources: python -m tests.remote.simulation

Time advances by one hop, which is a block's time on a link plus the latency. In each step a host gets what
its source had before it, as far as its own link and its share of the source's allow. Hosts ask a millisecond
apart, and a change of source costs a pause. The switch, the processors and the disks are never the limit.
"""

import itertools
import random
from typing import NamedTuple

import numpy as np

from pyobjstore.remote._download import _RELAY_SILENCE_SECONDS
from pyobjstore.remote._swarm import Swarm
from pyobjstore.remote._wire import CheckIn, Relay, block_bytes

_LATENCY_SECONDS = 0.0003
_PAUSE_SECONDS = 0.02
_ORIGIN = 0
_TRANSFERS_MAX = 50


class Outcome(NamedTuple):
    seconds: float  # until the last sound host has the object
    transfers: float  # the same, in units of one host's time
    origin_copies: float


def simulate(hosts, nbytes, rate, *, dead=(), slow=(), slow_senders=(), silent=(), seed=0):
    """Hosts count from 1, in the order in which they ask.

    `dead` ones lose power at a random moment, `slow` ones have a tenth of the rate both ways, `slow_senders`
    only outward, and `silent` ones do not serve.
    """
    rng, swarm, block = random.Random(seed), Swarm(nbytes), block_bytes(nbytes)
    step, alone, numbers = block / rate + _LATENCY_SECONDS, nbytes / rate, np.arange(hosts + 1)
    up, down = np.full((2, hosts + 1), float(rate))
    up[[*slow, *slow_senders]] /= 10
    down[list(slow)] /= 10
    dies_at = np.full(hosts + 1, np.inf)
    dies_at[list(dead)] = [rng.uniform(0, alone) for _ in dead]
    is_sound = ~np.isin(numbers, [*dead, *slow])
    relays = [None if number in (_ORIGIN, *silent) else Relay("", number, False, b"") for number in numbers]
    received = np.where(numbers == _ORIGIN, float(nbytes), 0.0)
    source, reads_from = np.zeros(hosts + 1, int), np.full(hosts + 1, np.inf)
    check_in_at = np.where(numbers == _ORIGIN, np.inf, numbers / 1000)
    origin_sent = 0.0
    for now in itertools.count(0, step):
        is_alive, is_whole = now < dies_at, received >= nbytes
        if is_whole[is_sound].all() or now > _TRANSFERS_MAX * alone + hosts / 1000:
            break
        gives_up = ~is_whole & (now > np.maximum(dies_at[source], reads_from) + _RELAY_SILENCE_SECONDS)
        has_just_finished = is_whole & (check_in_at < np.inf)
        for host in np.flatnonzero(is_alive & ((now >= check_in_at) | gives_up | has_just_finished)):
            verified = nbytes if is_whole[host] else int(received[host]) // block * block
            failed = relays[source[host]] if gives_up[host] else None
            told = swarm.check_in(CheckIn(b"%d" % host, relays[host], verified, failed), now)
            chosen = told.relay.port if told.relay else _ORIGIN
            if chosen != source[host] or reads_from[host] == np.inf:
                source[host], received[host], reads_from[host] = chosen, verified, now + _PAUSE_SECONDS
            check_in_at[host] = np.inf if is_whole[host] else now + told.seconds
        is_reading = is_alive & is_alive[source] & (now >= reads_from) & ~is_whole
        wanted = is_reading * np.clip(received[source] - received, 0, down * step)
        asked = np.bincount(source, wanted, hosts + 1)
        gained = wanted * np.minimum(1, up * step / np.maximum(asked, 1))[source]
        received = np.minimum(received + gained, nbytes)
        origin_sent += gained[source == _ORIGIN].sum()
    return Outcome(now, now / alone, origin_sent / nbytes)


def with_faults(hosts, nbytes, rate, seed, **shares):
    """`shares` gives, for each kind of fault, the part of the hosts that has it."""
    drawn = iter(random.Random(seed).sample(range(1, hosts + 1), hosts))
    faults = {kind: list(itertools.islice(drawn, round(share * hosts))) for kind, share in shares.items()}
    return simulate(hosts, nbytes, rate, seed=seed, **faults)


def print_table():
    rate = 10e9 / 8
    cases = {
        "None": {},
        "1% lose power": {"dead": 0.01},
        "1% at a tenth of the rate": {"slow": 0.01},
        "Both": {"dead": 0.01, "slow": 0.01},
        "5% of each": {"dead": 0.05, "slow": 0.05},
        "Half do not serve": {"silent": 0.5},
    }
    print("The worst of three seeds: seconds, times one host's time, and copies that the origin sent")
    for nbytes, (name, shares) in [(100 << 20, ("None", {})), *((10 << 30, case) for case in cases.items())]:
        cells = [
            max(with_faults(hosts, nbytes, rate, seed, **shares) for seed in range(3 if shares else 1))
            for hosts in (100, 1000)
        ]
        figures = " | ".join("{:.1f} s, {:.1f}x, {:.1f}".format(*cell) for cell in cells)
        print(f"| {nbytes >> 20:,} MiB | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    print_table()
