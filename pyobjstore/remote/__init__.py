"""Refs that resolve on other machines, over Arrow Flight.

    origin                                       another machine
    serve(): _server.py   <-- describe, read --  _client.py  <--  _copies.py  <--  Ref.get()
                          <-- ticket, redeem --              <--  _tickets.py

`fetch` and `exists` are what a Ref calls when its object is not on this machine. `take_ticket` and
`end_tickets` keep such an object while Dask or Ray carries its Ref. _wire.py is what both ends agree on,
_errands.py fetches for a forked child, and _bar.py shows a long transfer.
"""

from pyobjstore.errors import TransferError
from pyobjstore.remote._copies import exists, fetch
from pyobjstore.remote._server import Server, serve
from pyobjstore.remote._tickets import end_tickets, take_ticket

__all__ = ["Server", "TransferError", "end_tickets", "exists", "fetch", "serve", "take_ticket"]
