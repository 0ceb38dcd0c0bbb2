"""`softhca top`: the traffic and the trouble of each link, over the last interval."""
