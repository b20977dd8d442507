"""The origin's choice of sources, on a simulated network and clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobjstore.remote._swarm import Swarm
from pyobjstore.remote._wire import CheckIn, Relay
from tests.remote.simulation import simulate, with_faults

NBYTES, RATE = 90_000_000, 25_000_000


def test_sixteen_hosts_take_about_the_time_of_one():
    outcome = simulate(16, NBYTES, RATE)
    assert outcome.transfers < 1.25 and outcome.origin_copies < 1.1


@pytest.mark.parametrize("place", [1, 2, 3, 8, 16])
@pytest.mark.parametrize("fault", ["slow", "slow_senders"])
def test_a_slow_host_anywhere_and_a_dead_one_cost_little(fault, place):
    assert simulate(16, NBYTES, RATE, dead=[5], **{fault: [place]}).transfers < 2.2


def test_two_slow_hosts_at_the_head_are_found_out():
    assert simulate(16, NBYTES, RATE, slow=[1, 2]).transfers < 2


def test_hosts_that_do_not_serve_spread_over_those_that_do():
    assert simulate(16, NBYTES, RATE, silent=range(1, 9)).transfers < 2.6
    assert simulate(4, NBYTES, RATE, silent=range(1, 5)).origin_copies == pytest.approx(4)


def test_a_hundred_hosts_with_faults():
    assert with_faults(100, 1 << 30, 125e6, seed=0, dead=0.03, slow=0.03).transfers < 2


def test_slow_hosts_that_read_from_the_idle_origin_do_not_come_to_set_the_pace():
    assert with_faults(300, 1 << 30, 1.25e8, seed=0, slow=0.1).transfers < 4


def test_a_chain_too_long_for_its_object_breaks_up():
    assert simulate(600, 4 << 20, RATE).seconds < 600 * (64 << 10) / RATE


def test_a_host_that_can_reach_no_relay_turns_to_the_origin_and_leaves_the_rest():
    swarm = Swarm(NBYTES)
    for port in range(1, 9):
        swarm.check_in(CheckIn(b"%d" % port, Relay("h", port, False, b""), 0, None), 0)
    tried = [None]
    while relay := swarm.check_in(CheckIn(b"walled", None, 0, tried[-1]), 0).relay:
        tried.append(relay)
    assert len(tried) == 4


STEP = st.tuples(st.integers(1, 6), st.sampled_from([0, 0, 1, 5, 30]), st.booleans(), st.floats(0, 1.5))


@given(st.lists(STEP, max_size=60))
def test_whatever_hosts_report_every_source_leads_to_the_origin(steps):
    swarm, now, received, told = Swarm(NBYTES), 0.0, dict.fromkeys(range(1, 7), 0), {}
    for host, megabytes, has_failed, seconds in steps:
        now, received[host] = now + seconds, min(received[host] + megabytes * 10**6, NBYTES)
        relay = Relay("h", host, False, b"") if host < 6 else None
        news = CheckIn(b"%d" % host, relay, received[host], told.get(host) if has_failed else None)
        told[host] = swarm.check_in(news, now).relay
        assert told[host] is None or told[host] not in (relay, news.failed)
        roots = [m for m in (swarm._origin, *swarm._members.values()) if m.source is None]
        assert sum(len(root.with_all_behind()) for root in roots) == len(swarm._members) + 1, "no circle"
        assert all(root.received == NBYTES for root in roots if root.readers)
