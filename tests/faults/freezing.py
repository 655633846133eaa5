"""Stopping a child process."""

import os
import signal


def freeze(process):
    """Its other threads run on, and can answer a step, until one of them has taken the signal. So wait for that."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
