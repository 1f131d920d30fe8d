import pytest

from farm.driver.allocation import Allocation, JobState, NodeShare, parse_shares, without_allocation

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("env", "gpus", "megabytes"),
    [
        ({}, 0, 0),
        # The login shell's variable says nothing of what the job has.
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_MEM_PER_NODE": "100"}, 0, 100),
        ({"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "5,6", "SLURM_MEM_PER_CPU": "100"}, 2, 400),
        ({"SLURM_JOB_GPUS": "1,2,3", "SLURM_MEM_PER_GPU": "100"}, 3, 300),
        ({"SLURM_JOB_GPUS": "1,2,3", "SLURM_STEP_GPUS": "2"}, 1, 0),
        ({"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": ""}, 0, 0),
    ],
)
def test_only_what_the_job_has_on_this_node_counts(env, gpus, megabytes):
    own = Allocation.current(JOB | env)
    assert (own.cpus, own.gpus, own.memory or 0, own.has_other_nodes) == (4, gpus, megabytes << 20, False)


def test_a_login_node_is_no_part_of_the_allocation():
    assert Allocation.current({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}).has_other_nodes
    assert Allocation.current({"SLURM_JOB_ID": "7"}) is None and Allocation.current({"SLURM_CONF": "x"}) is None


@pytest.mark.parametrize(
    ("listing", "ending", "is_over"),
    [
        ("7 RUNNING N/A None", "", False),
        ("7 SUSPENDED N/A None", "", False),
        ("7 PENDING N/A ReqNodeNotAvail, Reserved for maintenance", "", False),
        ("8 CANCELLED N/A None\n7 RUNNING N/A None", "", False),
        ("7 RUNNING 2026-01-01T10:00:00 None", "was preempted", False),
        ("7 COMPLETING N/A TimeLimit", "reached its time limit", False),
        ("7 COMPLETING N/A None", "was cancelled or requeued", False),
        ("7 CANCELLED N/A None", "was cancelled", True),
        ("7 OUT_OF_MEMORY N/A OutOfMemory", "", True),
        ("", "", True),
    ],
)
def test_how_a_job_stands(listing, ending, is_over):
    state = JobState.parse("7", listing)
    assert (state.ending, state.is_over) == (ending, is_over)


def test_what_a_job_has_on_each_node():
    details = """JobId=70 ArrayJobId=7
     Nodes=x CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)

JobId=7 ArrayJobId=7
   NumNodes=5 NumCPUs=5
     Nodes=a[1-2] CPU_IDs=0-3,8 Mem=2 GRES=gpu:2(IDX:0,3)
     Nodes=b CPU_IDs=0 Mem=0 GRES=nic:4(CNT:4),gpu:a100:1(IDX:0),gpu:1g.5gb:2(IDX:1-2),gpu:4090:1(IDX:3)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
"""
    shares = [("a[1-2]", NodeShare(2, 2 << 20)), ("b", NodeShare(4, None)), ("c", NodeShare(0, None))]
    assert parse_shares("7", details) == shares


def test_a_new_step_keeps_only_the_way_to_the_controller():
    kept = {"SLURM_CONF": "x", "PATH": "y"}
    assert without_allocation(JOB | kept | {"SRUN_CPUS_PER_TASK": "1"}) == kept
