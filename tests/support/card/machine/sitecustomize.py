"""Installs the simulated GPU in each process that has this on PYTHONPATH, after torch's import.

Importing torch at once would slow down the many processes of Ray that never need it.
"""

import sys
from importlib.util import find_spec


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        sys.meta_path.insert(0, self)  # A library may only be asking whether torch is there.
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.support import card

            card.install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
