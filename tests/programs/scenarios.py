"""`scenarios.py NAME ARGUMENT...` calls the function of that name in endings.py or misuse.py."""

import sys

import endings
import misuse

(vars(endings) | vars(misuse))[sys.argv[1]](*sys.argv[2:])
