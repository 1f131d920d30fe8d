import pytest

from farm.runner.crashes import describe_crash
from farm.runner.disk_watch import DiskWatch
from farm.runner.machine_faults import blame_machine
from tests.runner.test_crashes import BUG, ENDINGS, PEER, STEP, TORCHRUN, traceback

NO_SPACE = traceback("OSError: [Errno 28] No space left on device")
POSITION = traceback("RuntimeError: [enforce fail at inline_container.cc:668] . unexpected pos 704 vs 598")
COLLECTIVE = traceback("RuntimeError: [unbound_buffer.cc:78] Timed out waiting 5000ms for recv operation to complete")
WATCHDOG = "[E] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5) ran for 600010 milliseconds\nbye\n"


@pytest.fixture
def blame(tmp_path):
    def blame(text, code=1, peers=(), was_full="", pause=""):
        disks, peers = DiskWatch({"job.dir": tmp_path}, tmp_path), tuple(each.encode() for each in peers)
        disks.was_full = was_full
        crash = describe_crash("the command", code, text.encode(), False, peers)
        return blame_machine(crash, code, text.encode(), peers, disks, pause)

    return blame


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "error",
    [
        NO_SPACE,
        traceback("OSError: [Errno 122] Disk quota exceeded"),
        traceback("safetensors.SafetensorError: I/O error: No space left on device (os error 28)"),
        POSITION.replace("train.py", "/lib/torch/serialization.py"),
    ],
)
def test_a_raised_lack_of_room_needs_no_disk_that_is_still_full(blame, error, ending):
    outcome = blame(STEP + error + ending)
    assert (outcome.how, outcome.code) == ("error", "disk-full") and "the disk at /" in outcome.message


def test_a_peers_lack_of_room_a_tools_and_the_disk_that_the_error_names(blame):
    assert blame(PEER, peers=[NO_SPACE]).how == blame("cp: error writing 'a': No space left on device\n").how == "error"
    assert "the disk at /proc," in blame(traceback("OSError: [Errno 28] No space left on device: '/proc/a/b'")).message


@pytest.mark.parametrize(
    "text",
    [
        "No space left on device\n",
        "OSError: [Errno 28] No space left on device\n",
        "warning: could not write the cache: No space left on device\n",
        traceback("RuntimeError: No space left on device"),
        traceback("OSError: [Errno 28] inotify watch limit reached"),
        POSITION,
        NO_SPACE + STEP,
        NO_SPACE + BUG,
        "",
    ],
)
def test_the_words_alone_change_no_verdict(blame, text):
    outcome = blame(text)
    assert outcome.how == "crashed" and "the disk is full" not in outcome.message


@pytest.mark.parametrize(
    ("text", "code", "how"),
    [
        (POSITION, 1, "error"),
        (traceback("OSError: 4096 requested and 0 written"), 1, "error"),
        ("could not save the model\n", 1, "error"),
        ("", 120, "error"),
        (STEP, -7, "error"),
        (BUG, 1, "crashed"),
        ("the config is wrong\n", 2, "crashed"),
        (STEP, -11, "crashed"),
    ],
)
def test_a_full_disk_excuses_only_what_it_can_cause(blame, text, code, how):
    assert blame(text, code, was_full="the disk is full").how == how


@pytest.mark.parametrize(
    ("text", "code"),
    [(COLLECTIVE, 1), (COLLECTIVE + TORCHRUN % 1, 1), (PEER, 1), (WATCHDOG + TORCHRUN % -6, 1), (STEP, 124), ("", -14)],
)
def test_the_jobs_own_timeout_is_excused_only_after_a_pause(blame, text, code):
    assert blame(text, code).how == "crashed"
    outcome = blame(text, code, pause="the machine was paused for 60 s")
    assert outcome.how == "lost" and outcome.message.startswith("the machine was paused for 60 s, and then")


@pytest.mark.parametrize(("text", "code"), [(BUG, 1), ("timeout: 30\n" + BUG, 1), (STEP, -11), (STEP, 3)])
def test_a_pause_excuses_no_other_crash(blame, text, code):
    assert blame(text, code, pause="the machine was paused for 60 s").how == "crashed"
