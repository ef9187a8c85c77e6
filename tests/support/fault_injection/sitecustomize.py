"""Loaded by each Python process that a test starts: crash or block it when it creates a matching directory."""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path


def _handle_audit_event(event, arguments):
    if event != "os.mkdir":
        return
    path = os.fspath(arguments[0])
    if (crash_at := os.environ.get("CRASH_AT")) and re.search(crash_at, path):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    if (block_at := os.environ.get("BLOCK_AT")) and re.search(block_at, path):
        signal_path = Path(os.environ["BLOCK_SIGNAL_PATH"])
        if not signal_path.exists():
            signal_path.write_text(str(os.getpid()))
            while signal_path.read_text():
                time.sleep(0.02)


sys.addaudithook(_handle_audit_event)
