"""`scenarios.py NAME ARGUMENT...` runs one."""

import sys

import endings
import misuse

(vars(endings) | vars(misuse))[sys.argv[1]](*sys.argv[2:])
