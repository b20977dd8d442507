"""Refs that resolve on other machines, over Arrow Flight.

    origin                                       another machine
    serve(): _server.py   <-- describe, read --  _client.py  <--  _copies.py  <--  Ref.get()
                          <-- redeem ----------

`fetch` and `exists` are what a Ref calls when its object is not on this machine. _wire.py is what both ends
agree on, _errands.py fetches for a forked child, and _bar.py shows a long transfer.
"""

from pyobjstore.errors import TransferError
from pyobjstore.remote._copies import exists, fetch
from pyobjstore.remote._server import Server, serve

__all__ = ["Server", "TransferError", "exists", "fetch", "serve"]
