"""The card's programming interface: all that it and a driver have in common."""
