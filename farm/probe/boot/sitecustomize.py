"""Starts the probe. The runner puts this folder on PYTHONPATH, so every version of Python must be able to parse it."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

if "FARM_STAGE" in os.environ and sys.version_info[:2] >= (3, 9):
    import importlib.util

    _package = os.path.join(os.path.dirname(os.path.dirname(_here)), "__init__.py")
    _spec = importlib.util.spec_from_file_location("_farm", _package)
    assert _spec and _spec.loader
    sys.modules["_farm"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["_farm"])
    importlib.import_module("_farm.probe.start").start()
elif "FARM_CHANNEL" in os.environ and '"probe": true' in os.environ.get("FARM_STAGE", ""):
    with open(os.path.join(os.environ["FARM_CHANNEL"], "events"), "a") as _events:
        _events.write('{"type":"Notice","message":"the probe is off: it needs Python 3.9 or later"}\n')

# This file hides any sitecustomize that the environment already has, so run that one too.
_own = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    sys.modules["sitecustomize"] = _own
    if "sitecustomize" not in str(_error):
        raise
