"""Decides which secrets a run withholds from its jobs, and which it masks."""

import os
from collections.abc import Mapping

from farm.driver.options import Options
from farm.model.plan import Plan
from farm.runner.messages import Hidden
from farm.util.credentials import KEY_LENGTH, PASSWORD_VARIABLE, credentials, history_secrets, passwords_in, ray_tokens
from farm.util.errors import InputError
from farm.util.masking import KNOWN, MIN_LENGTH

# A shorter value, such as a user's name, may be in another variable by chance.
_UNIQUE_LENGTH = 10


def require_secrets(plan: Plan) -> None:
    for name in dict.fromkeys(name for job in plan.jobs for name in job.secrets):
        if not os.environ.get(name):
            raise InputError(f"the suite names the secret {name}, which is not set in this environment")
        if len(os.environ[name]) < MIN_LENGTH:
            raise InputError(f"the secret {name} has under {MIN_LENGTH} characters, too few to mask; put it in `env`")


def secret_names(plan: Plan) -> set[str]:
    """The variables that the suite calls secret, whichever of its jobs are to run."""
    return {*plan.secrets, *(name for job in plan.jobs for name in job.secrets), *filter(None, [plan.webhook])}


def hide_secrets(plan: Plan, options: Options, env: Mapping[str, str] = os.environ) -> Hidden:
    """Returns what the runners must hide, and from now on masks the same in this process."""
    history = options.history or env.get("FARM_HISTORY") or ""
    names = secret_names(plan)
    if history_secrets(history) and not passwords_in(history):
        names.add(PASSWORD_VARIABLE)
    declared = {env.get(name, "") for name in secret_names(plan)}
    # The embedded Ray's token is in this process's variables, but not among the user's.
    own = ray_tokens(env) | ray_tokens(os.environ)
    own |= history_secrets(history, env) | history_secrets(env.get("FARM_HISTORY"), env)
    masked = declared | own | credentials(env) | passwords_in(plan.storage or "") | passwords_in(options.address or "")
    if plan.webhook:
        masked |= _webhook_parts(env.get(plan.webhook, ""))
    KNOWN.add(masked)
    values = frozenset(value for value in declared | own if len(value) >= _UNIQUE_LENGTH)
    return Hidden(names=frozenset(names), values=values, masked=frozenset(masked))


def _webhook_parts(url: str) -> set[str]:
    """A webhook's key is in its path, which HTTP libraries print apart from the host."""
    path = url.partition("://")[2].partition("/")[2]
    return {part for part in (path, path.rpartition("/")[2]) if len(part) >= KEY_LENGTH} | passwords_in(url)
