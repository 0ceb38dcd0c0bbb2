"""The process that runs a fabric."""
