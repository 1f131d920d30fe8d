import pytest

from farm.runner.crashes import describe_crash


def traceback(error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n{error}\n'


CLASH, BUG = traceback("OSError: [Errno 98] Address already in use"), traceback("RuntimeError: shape mismatch")
OOM = traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. Try setting it without paging")
WARNING, STEP = "exporter: Address already in use, going on without it\n", "step=1 loss=2.0\n"
PEER = traceback("torch.distributed.DistNetworkError: Connection reset by peer")
TORCHRUN = "E0101 10:00:00.0 7 api.py:874] failed (exitcode: %d) local_rank: 0 (pid: 8)\n" + traceback(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n==========\ntrain.py FAILED\n----------\n"
    "Root Cause (first observed failure):\n[0]:\n  exitcode  : 1 (pid: 8)\n=========="
)
ACCELERATE = traceback("subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 1.")
DEEPSPEED = "[10:00] [INFO] [launch.py:319] Killing subprocess 8\n[10:00] [ERROR] [launch.py:325] [] exits with return code = 1\n"
ENDINGS = ["", TORCHRUN % 1, ACCELERATE, DEEPSPEED, PEER + TORCHRUN % 1, "wandb: Find logs at: wandb\n"]


def crash(text, code=1, **more):
    return describe_crash("the command", code, text.encode(), False, **more)


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_last_error_decides_on_a_retry(ending):
    assert crash(BUG + STEP + CLASH + ending).how == "lost"
    for earlier in (WARNING, CLASH, OOM, "No space left on device\n"):
        outcome = crash(earlier + BUG + ending)
        assert outcome.message == "the command exited with status 1 (RuntimeError: shape mismatch)"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (WARNING, 1),
        (CLASH + STEP, 1),
        (CLASH + "the config is wrong\n", 1),
        (CLASH + STEP + TORCHRUN % 1, 1),
        (CLASH + STEP + ACCELERATE, 1),
        (CLASH + TORCHRUN % -11, 1),
        (CLASH, -11),
        (CLASH, 134),
        ("Exception in thread Thread-1:\n" + CLASH, 1),
        (CLASH + "\nDuring handling of the above exception, another exception occurred:\n\n" + BUG, 1),
        (OOM + STEP, 2),
    ],
)
def test_an_error_that_the_process_survived_is_not_its_cause(text, code):
    outcome = crash(text, code)
    assert outcome.how == "crashed" and "in use" not in outcome.message and "memory" not in outcome.message


@pytest.mark.parametrize("ending", ["", TORCHRUN % 1, ACCELERATE], ids=["alone", "torchrun", "accelerate"])
@pytest.mark.parametrize("earlier", [CLASH, "OSError: [Errno 98] Address already in use\n", "Address already in use\n"])
@pytest.mark.parametrize(
    "reason",
    [
        "ERROR:root:the config is wrong\n",
        "E0101 10:00:00.0 7 train.py:9] the config is wrong\n",
        "[E 10:00:00 train:9] the config is wrong\n",
        "INFO the accuracy is too low\n",
        "ERROR: bad config, shutting down\n",
        "  error: the config is wrong\n",
        "validation FAILED\n",
        " 50%|#####     | 5/10 [00:01<00:01, 5it/s]\n",
    ],
)
def test_a_trainer_that_gives_up_after_a_harmless_clash_is_not_retried(earlier, reason, ending):
    assert crash(earlier + reason + ending).how == "crashed"


@pytest.mark.parametrize(
    "text",
    [
        "exporter: [Errno 98] Address already in use\n",
        "INFO:root:exporter error: Address already in use\n",
        STEP + "ERROR:root:exporter: Address already in use\n",
        BUG + "ERROR:root:exporter: Address already in use\n",
        CLASH.replace("<module>", "start_exporter"),
    ],
)
def test_a_clash_that_is_printed_last_need_not_have_ended_the_process(text):
    assert crash(text).how == "crashed"


def test_other_forms_of_a_port_clash():
    assert crash("bind: Address already in use\n").how == "lost"
    assert crash("terminate called after throwing\n  what():  Address already in use\n", -6).how == "lost"
    assert crash("".join(f"[rank0]: {line}\n" for line in CLASH.splitlines())).how == "lost"
    assert (
        crash(CLASH + "\nThe above exception was the direct cause of the following exception:\n\n" + BUG).how == "lost"
    )
    assert crash("ERROR: [Errno 98] error while attempting to bind: address already in use\n").how == "lost"
    assert crash(CLASH + "[W101 10:00:00.0 ProcessGroupNCCL.cpp:1496] Warning: failed to destroy\n").how == "lost"
    assert (
        crash(CLASH.replace("<module>", "main") + "\nSet the environment variable HYDRA_FULL_ERROR=1\n").how == "lost"
    )
    assert crash("Error: listen EADDRINUSE\n    at listen (net:1)\n  errno: -98\n}\n\nNode.js v20.1.0\n").how == "lost"
    assert crash(PEER, peers=(CLASH.encode(),)).how == "lost"
    assert crash(BUG, peers=(CLASH.encode(),)).how == crash(PEER).how == "crashed"


def test_memory_is_named_when_it_ended_the_process():
    assert "it ran out of memory (torch.OutOfMemoryError" in crash(STEP + OOM + TORCHRUN % 1).message
    assert (
        "it ran out of memory"
        in crash(
            OOM + STEP + "W0101 10:00:00.0 7 api.py:900] Sending process 9 closing signal SIGTERM\n" + TORCHRUN % 1
        ).message
    )
    assert "out-of-memory kill" in crash(STEP + TORCHRUN % -9).message
