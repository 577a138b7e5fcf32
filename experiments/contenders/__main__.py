"""Serve pickled calls from standard input until EOF. `experiments.environments` is the client."""

import os
import pickle
import sys
from importlib import import_module

replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep library output out of the reply stream
while sys.stdin.buffer.peek():
    module, function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(getattr(import_module(f"{__package__}.{module}"), function)(*arguments), replies)
    replies.flush()
