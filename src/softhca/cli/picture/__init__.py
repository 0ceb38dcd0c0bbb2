"""The picture that `softhca draw` makes, as input for Graphviz."""
