"""The card's programming interface: the layouts and codes that the card and a driver must agree on."""
