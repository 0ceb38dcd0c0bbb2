"""The adapters: the kinds of host channel adapter (HCA) that a node can have.

An adapter only translates its own queue formats, contexts and events to and from those of transport/, where
all protocol logic is. soft/ is the default adapter. infinihost/ models a real card, and mthca/ is the driver
for that card.
"""
