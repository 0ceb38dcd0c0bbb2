"""The Python API: fabrics, their options, and how a program gets onto a node."""
