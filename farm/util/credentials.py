"""Finds the credentials that the farm itself uses: for the history, Ray, W&B and S3."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

PASSWORD_VARIABLE = "PGPASSWORD"
"""PostgreSQL's client reads this if the history's URL has no password."""
# Jobs use these services too, and their libraries read these variables, so they are masked but not withheld.
_SHARED = ("WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
KEY_LENGTH = 16
"""No real key is shorter. A stand-in such as `testing` must not be masked in a job's metrics."""


def passwords_in(url: str) -> set[str]:
    """The passwords in a URL, as they are written there and decoded."""
    found = set(re.findall(r"[?&](?:ssl)?password=([^&]+)", url))
    found |= {quoted or bare for quoted, bare in re.findall(r"(?:^|\s)password ?= ?(?:'([^']+)'|(\S+))", url)}
    user, password = match.groups() if (match := re.search(r"://?([^:/]*):(.+)@", url)) else ("", "")
    # An `@` that was not escaped makes the rest of a password look like the host, which error messages name.
    found |= {password, *password.split("@")}
    found |= set(map(unquote, found))
    return _distinctive(found - {user}) | ({f":{password}@"} if password else set())


def _distinctive(passwords: set[str]) -> set[str]:
    """Leaves out a short number, since masking it would cut digits out of the metrics."""
    return {each for each in passwords if not re.fullmatch(r"[\d.]{0,12}", each)}


def is_url(where: str) -> bool:
    """True for a mistyped URL and for libpq's `host=a password=b` too, which must not become the name of a file."""
    return bool(re.search(r"://|^postgres[\w+]*:|(?:^|[\s;])(?:password|dbname) ?=", where))


def history_secrets(where: str | None, env: Mapping[str, str] = os.environ) -> set[str]:
    """A database server's URL and its password. The path of a SQLite file is no secret."""
    if not where or not is_url(where) or where.startswith("sqlite"):
        return set()
    return {where, *(passwords_in(where) or _distinctive({env.get(PASSWORD_VARIABLE, "")}))}


def ray_tokens(env: Mapping[str, str]) -> set[str]:
    tokens = {env.get("RAY_AUTH_TOKEN", "")}
    with suppress(OSError):
        file = Path(env.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token"))
        tokens.add(file.read_text(errors="replace").strip() if file.is_file() else "")
    return tokens - {""}


def credentials(env: Mapping[str, str]) -> set[str]:
    """All that must be masked whatever the suite says."""
    shared = {env[name] for name in _SHARED if len(env.get(name, "")) >= KEY_LENGTH}
    return shared | history_secrets(env.get("FARM_HISTORY"), env) | ray_tokens(env)
