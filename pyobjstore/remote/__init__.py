"""Refs that resolve on other machines, over Arrow Flight.

    origin                                          another machine
    serve(): _server.py   <-- describe ----------   _copies.py  <--  Ref.get()
                          <-- ticket, redeem ----   _tickets.py
      _broadcasts.py      <-- check in, digests -   _download.py  -- read -->  the origin, or a relay
      _swarm.py                                     _relay.py    <-- read ---  the next machine

`fetch`, `fetch_all` and `exists` are what a Ref calls when its object is not on this machine. `take_tickets`
and `end_tickets` keep such an object while Dask or Ray carries its Ref. _wire.py is what all agree on,
_client.py connects, _errands.py fetches for a forked child, and _bar.py shows a long transfer.
"""

from pyobjstore.errors import TransferError
from pyobjstore.remote._copies import exists, fetch, fetch_all
from pyobjstore.remote._server import Server, serve
from pyobjstore.remote._tickets import end_tickets, take_tickets

__all__ = ["Server", "TransferError", "end_tickets", "exists", "fetch", "fetch_all", "serve", "take_tickets"]
