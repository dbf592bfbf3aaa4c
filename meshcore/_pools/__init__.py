"""Pools of replicas, `map`, and the `Executor`. Their names are in `meshcore` itself."""
