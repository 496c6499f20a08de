"""The tensor that knows it is sharded, and the ways into and out of it."""
