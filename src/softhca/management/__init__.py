"""The built-in subnet manager (SM) and its subnet administrator (SA), which stand in for OpenSM.

manager.py sweeps the subnet and routing.py fills the switches' tables. builtin.py repeats the sweep whenever
the subnet changes, and uses bring_up.py for ports that have a driver. administrator.py answers queries.
"""
