"""`--awkward`: choices that the verbs allow, and that a ConnectX does not make.

A program that was tested on one adapter comes to rely on that adapter's habits. Each kind of awkwardness
drops one habit, so that such a program fails. A correct program must notice nothing but a loss of speed.

adapter.py attaches the chosen kinds to an adapter whose driver has just been loaded. numbers.py chooses QP
numbers, keys and LIDs, completions.py delays completions and chooses events, and reordering.py changes the
order in which a responder reaches memory. Only a fabric with the option imports this package.
"""
