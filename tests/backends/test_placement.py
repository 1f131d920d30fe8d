import json

import ray

from tests.helpers.commands import wait_for

MEET = "touch here-${{ job.name }}; until test $(ls here-* | wc -l) = 3; do sleep 0.05; done"


def test_jobs_side_by_side_see_disjoint_gpus_and_ports_and_a_cpu_job_sees_none(run_suite):
    ran = run_suite(f"""
        defaults: {{timeout: 60s}}
        jobs:
          - name: j
            matrix: {{gpus: [2, 0], include: [{{gpus: 2.0}}]}}
            resources: {{gpus: "${{{{ matrix.gpus }}}}"}}
            stages:
              - kind: command
                run: {MEET}; echo "$CUDA_VISIBLE_DEVICES/$MASTER_PORT/${{LOCAL_RANK-unset}}/${{RAY_AUTH_TOKEN-unset}}"
    """)
    first, cpu, second = (ran.log(job.name).strip().split("/") for job in ran.result.jobs)
    assert sorted(first[0].split(",") + second[0].split(",")) == ["0", "1", "2", "3"] and cpu[0] == ""
    assert len({first[1], cpu[1], second[1]}) == 3 and cpu[2:] == ["unset", "unset"]
    wait_for(lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()))


def test_a_stage_that_can_never_fit_is_refused_at_once(run_suite):
    ran = run_suite("""
        jobs:
          - {name: gpus, stages: [{kind: train, run: x}, {kind: command, run: x, resources: {gpus: 5}}]}
          - {name: type, resources: {gpus: 1, accelerator: Z9}, stages: [{kind: command, run: x}]}
          - {name: memory, resources: {memory: 99TiB}, stages: [{kind: command, run: x}]}
          - {name: nodes, resources: {nodes: 2}, stages: [{kind: command, run: x}]}
          - {name: fits, resources: {memory: 1MiB}, stages: [{kind: command, run: "true"}]}
    """)
    assert list(ran.statuses.values()) == ["error"] * 4 + ["passed"] and ran.result.exit_status == 3
    assert "needs 5 GPUs, and no node has more than 4" in ran.says("gpus/command") and ran["gpus"].attempts == 0
    assert "Z9" in ran.says("type") and "99 TiB" in ran.says("memory") and "2 nodes" in ran.says("nodes")


def starts(ran):
    return [job.name for job in sorted(ran.result.jobs, key=lambda job: job.stages[0].attempt_log[0].started)]


def test_runners_are_reused_and_fractions_share_a_gpu(run_suite):
    ran = run_suite("""
        jobs:
          - name: j
            matrix: {n: [1, 2, 3]}
            resources: {gpus: 4}
            stages: [{kind: command, run: echo $PPID}]
          - name: half
            matrix: {n: [1, 2, 3, 4, 5]}
            resources: {gpus: 0.5}
            stages:
              - kind: command
                run: touch here-${{ matrix.n }}; until test $(ls here-* | wc -l) = 5; do sleep 0.05; done
                timeout: 60s
          - name: jax
            matrix: {gpus: [0.5, 1]}
            resources: {gpus: "${{ matrix.gpus }}"}
            stages:
              - {kind: command, run: 'echo "[$XLA_PYTHON_CLIENT_PREALLOCATE]"'}
              - {kind: command, name: own, run: 'echo "[$XLA_PYTHON_CLIENT_PREALLOCATE]"', env: {XLA_PYTHON_CLIENT_PREALLOCATE: "1"}}
    """)
    assert ran.result.status == "passed"
    assert [ran.log(f"jax[gpus={name}").strip() for name in ("0.5]", "1]", "0.5]/own")] == ["[false]", "[]", "[1]"]
    assert len({ran.log(f"j[n={n}]") for n in (1, 2, 3)}) == 1


def test_a_large_job_is_not_starved_and_the_longest_goes_first_next_time(run_suite):
    suite = """
        defaults: {resources: {gpus: 2}}
        jobs:
          - {name: first, stages: [{kind: command, run: sleep 0.3}]}
          - {name: large, resources: {gpus: 4}, stages: [{kind: command, run: sleep 2}]}
          - {name: small, matrix: {n: [1, 2, 3]}, stages: [{kind: command, run: "true"}]}
    """
    assert starts(run_suite(suite))[:2] == ["first", "large"]
    assert starts(run_suite(suite))[0] == "large"


def test_ranks_get_their_variables_and_a_launcher_cannot_escape_its_gpus(run_suite, write):
    write("show.py", "import os, json; print(json.dumps(dict(os.environ)))")
    ran = run_suite("""
        defaults: {resources: {gpus: 2}}
        jobs:
          - {name: ranks, processes: 2, stages: [{kind: command, run: python show.py; sleep 2}]}
          - {name: escapes, stages: [{kind: command, run: 'CUDA_VISIBLE_DEVICES=0,1,2,3 python show.py; sleep 2'}]}
    """)
    ranks = [json.loads(line.partition(" ")[2]) for line in sorted(ran.log("ranks").splitlines())]
    assert [(env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"]) for env in ranks] == [("0", "0", "2"), ("1", "1", "2")]
    assert json.loads(ran.log("escapes"))["CUDA_VISIBLE_DEVICES"].split(",") == ran["escapes"].attempt_log[0].devices[0]


def test_every_fourth_with_one_and_with_four_ranks_on_one_untagged_pipe(run_suite, write):
    write(
        "sync.py",
        """
        import os, sys
        every = int(sys.argv[1])
        for batch in range(24 * every):
            step, last = batch // every + 1, (batch + 1) % every == 0
            os.write(1, f"step={step}, accelerator.sync_gradients={last}\\n".encode())
            if last:
                os.write(1, f"step:{step} total_loss:{9 / (step + 9):.3f}\\n".encode())
        """,
    )
    ran = run_suite("""
        jobs:
          - name: sync
            matrix: {ranks: [1, 4], every: [4, 1]}
            stages:
              - kind: train
                run: for _ in $(seq ${{ matrix.ranks }}); do python sync.py ${{ matrix.every }} & done; wait
                checks: {grad_sync: {every: 4}, progress: {values: 24}}
    """)
    assert list(ran.statuses.values()) == ["passed", "regressed"] * 2
