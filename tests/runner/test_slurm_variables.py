def test_a_job_gets_no_ranks_from_slurm_unless_its_suite_sets_them(run_suite, monkeypatch):
    for name in ("SLURM_NTASKS", "SLURM_PROCID", "SLURMD_NODENAME", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_btl"):
        monkeypatch.setenv(name, "4")
    ran = run_suite("""
        jobs:
          - {name: a, env: {SLURM_JOB_NAME: mine}, stages: [{kind: command, run: "env | grep -E '^(SLURM|PMI|OMPI)'"}]}
    """)
    assert sorted(ran.log("a").split()) == ["OMPI_MCA_btl=4", "SLURM_JOB_NAME=mine"]
