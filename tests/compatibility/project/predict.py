"""A stand-in for inference: predict.py OUT"""

import json
import os
import sys
from pathlib import Path

scale = 1.5 if os.environ.get("FAULT") == "planted" else 1
rows = [{"prediction": scale * index / 10, "text": f"answer {index}"} for index in range(12)]
Path(sys.argv[1]).write_text(json.dumps(rows))
