"""The adapters: the kinds of host channel adapter (HCA) that a node can have.

An adapter only translates its own queue formats, contexts and events to and from those of transport/, where
all protocol logic is. soft/ is the default adapter. connectx/ is the adapter of most real clusters, as
programs see it. direct/ has what those two share. infinihost/ models an older card down to its registers, and
mthca/ is the driver for that card.
"""
