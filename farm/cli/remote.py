"""`farm run --address http://...`."""

from __future__ import annotations

import signal
import sys

from farm.backends.ray.session import expect_secrets
from farm.driver.folder_lock import own_folder
from farm.driver.options import Options
from farm.model.paths import RunFolder
from farm.model.plan import Plan
from farm.model.result import new_run_id
from farm.remote.client import RemoteRun
from farm.reports import github


def run_remotely(plan: Plan, options: Options, cpu: bool, detach: bool) -> int:
    assert plan.path and options.address
    expect_secrets(plan)
    switches = {
        "--cpu": cpu,
        "--fail-fast": options.fail_fast,
        "--no-record": not options.record,
        "--require-baseline": options.require_baseline,
        f"--wait-for-nodes={options.wait_for_nodes}": options.wait_for_nodes,
    }
    run = new_run_id()
    folder = RunFolder(options.out.absolute()) if options.out else RunFolder.under_home(run)
    remote = RemoteRun(options.address, run, folder)
    with own_folder(folder, run):
        remote.submit(plan, [f"./{plan.path.name}", *(flag for flag, on in switches.items() if on)], options.history)
    if detach:
        print(f"submitted; follow it with `farm status`, `farm logs` and `farm stop`\n{run}")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with github.commands_off():
        try:
            remote.follow()
        except KeyboardInterrupt:
            print("stopping the remote run; interrupt again to leave it", file=sys.stderr)
            remote.stop()
            remote.follow()
    remote.fetch()
    print(f"the run folder was brought to {folder.path}")
    status = remote.exit_status()
    if folder.result.exists():
        github.publish(folder.read_result())
    return status
