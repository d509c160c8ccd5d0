"""The parent of one worker, which tells the caller how the worker ended.

It runs as a script under `python -I -S`, so that it holds none of the caller's memory. It ends when the worker does,
or when the caller's end of the socket closes. The worker notices that its parent has gone, and ends too.
"""

import os
import sys
import threading


def supervise(worker: int, socket: int) -> None:
    def end_with_the_caller() -> None:
        try:
            os.read(socket, 1)
        finally:
            os._exit(0)

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    os.write(socket, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))


if __name__ == "__main__":
    supervise(*map(int, sys.argv[1:]))
