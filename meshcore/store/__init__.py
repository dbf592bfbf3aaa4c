"""A rendezvous store that speaks torch's TCPStore protocol, as server and as client."""

from meshcore import BarrierTimeout
from meshcore.store._client import Store, open_store
from meshcore.store._connection import StoreError
from meshcore.store._server import StoreServer, open_store_server

__all__ = [
    "BarrierTimeout",
    "Store",
    "StoreError",
    "StoreServer",
    "open_store",
    "open_store_server",
]
