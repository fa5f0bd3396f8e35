"""An object that hangs, crashes or fails on request, for tests of hosting one in a child process.

This module has no slow imports, so the child starts quickly.
"""

import os
import time

from serve_app.errors import SettingsError


class Troubled:
    broken = False

    def is_broken(self):
        return self.broken

    def pid(self):
        return os.getpid()

    def hang(self):
        time.sleep(600)

    def crash(self):
        os._exit(7)

    def fail(self, broken):
        self.broken = broken
        raise RuntimeError("an illegal memory access\nand some advice")

    def refuse(self):
        raise SettingsError("dtype: no bfloat16")
