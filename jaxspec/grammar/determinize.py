"""A script that has outlines-core turn the regex on its input into a table of bytes.

outlines-core sets itself no limit and cannot be interrupted, and a short regex can have billions of
states. So it runs in a process of its own, which imports nothing else and gives up in time.

The arguments are the most states and seconds. The output has 257 shorts a state, the start first:
the state after each byte or -1, then 0 if the text may end there or -1.
"""

import array
import os
import sys
import threading
import time

TOO_MANY_STATES, TOO_SLOW = 3, 4
END = 256


def _write_table(regex: str, most_states: int) -> int:
    from outlines_core import Index, Vocabulary

    # `\z` keeps `ab` in `a|ab`, which would stop at the first match, but it needs a byte before
    # it. The empty option stops the search for a later start, which can take exponentially long.
    # That option hides the next state unless it matches too, hence the optional second byte.
    vocabulary = Vocabulary(END, {bytes([byte]): [byte] for byte in range(256)})
    index = Index(rf"x(?:x(?:{regex}))?\z|", vocabulary)
    edges = index.get_transitions()
    start = edges.pop(edges.pop(index.get_initial_state())[ord("x")])[ord("x")]
    if len(edges) > most_states:
        return TOO_MANY_STATES
    numbers = {state: i for i, state in enumerate(dict.fromkeys([start, *edges]))}
    for state in numbers:
        row = array.array("h", [-1]) * (END + 1)
        for byte, after in edges[state].items():
            row[byte] = 0 if byte == END else numbers[after]
        sys.stdout.buffer.write(row)
    sys.stdout.flush()
    return 0


def _give_up_after(seconds: float) -> None:
    while time.process_time() < seconds:
        time.sleep(0.05)
    os._exit(TOO_SLOW)


if __name__ == "__main__":
    threading.Thread(target=_give_up_after, args=[float(sys.argv[2])], daemon=True).start()
    sys.exit(_write_table(sys.stdin.read(), int(sys.argv[1])))
