"""The table of device operations, as abstract classes, with the checks that are the same for every adapter.

A driver subclasses Device and each kind of object. It implements the methods that begin with an underscore,
and may take their arguments as checked.
"""
