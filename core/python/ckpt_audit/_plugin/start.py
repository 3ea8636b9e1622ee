"""The script that the binary starts, with a plugin's path. Its stdin is a socket, on which the two speak."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"plugins need Python 3.10 or later, which {sys.executable} is not; name another with --python")
    # The plugin's folder is the user's, and may be an input.
    sys.dont_write_bytecode = True
    from ckpt_audit._plugin.serve import serve

    serve(sys.argv[1])
