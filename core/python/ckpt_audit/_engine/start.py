"""The script that the binary starts. Its stdin is a socket, on which the two speak."""

import importlib
import importlib.util
import json
import os
import socket
import sys


def main() -> None:
    link = socket.socket(fileno=os.dup(0)).makefile("rwb")
    # A library that asks a question must not read the binary's next message as the answer.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    lacking = [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]
    lacking += ["version 3.10 or later"] * (sys.version_info[:2] < (3, 10))
    link.write(json.dumps({"lacks": " and no ".join(lacking) or None}).encode() + b"\n")
    link.flush()
    if not lacking:
        importlib.import_module("ckpt_audit._engine.serve").serve(link)


if __name__ == "__main__":
    main()
