"""The firmware: one small function for each command, found through a table."""
