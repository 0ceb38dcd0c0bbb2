"""A Python process that runs a test's statements one by one, so a test can act on several nodes in turn."""

import ast
import subprocess
import sys
from subprocess import PIPE

from harness import read_until

LOOP = """
import ast, errno, os, select, sys
from socket import *
setdefaulttimeout(30)

def udp(*address, family=AF_INET):
    made = socket(family, SOCK_DGRAM)
    if address:
        made.bind(address)
    return made

names = dict(globals())
for line in sys.stdin:
    *statements, last = ast.parse(ast.literal_eval(line)).body
    try:
        exec(compile(ast.Module(statements, []), "test", "exec"), names)
        result = (eval if isinstance(last, ast.Expr) else exec)(ast.unparse(last), names)
    except OSError as error:
        result = errno.errorcode.get(error.errno, type(error).__name__)
    print(repr(result), flush=True)
"""


class Interpreter:
    """A call returns the value of the last statement, or the name of the errno that a statement raises."""

    def __init__(self, node=None, prefix=()):
        command = [*prefix, sys.executable, "-ISc", LOOP]
        self.process = (subprocess.Popen if node is None else node.popen)(command, stdin=PIPE, stdout=PIPE)
        self.address = None if node is None else node.address

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()

    def __call__(self, code):
        self.process.stdin.write(f"{code!r}\n".encode())
        self.process.stdin.flush()
        return ast.literal_eval(read_until(self.process.stdout.fileno(), rb"\n"))
