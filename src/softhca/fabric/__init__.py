"""Ports, links and switches: what carries packets from one adapter to another."""
