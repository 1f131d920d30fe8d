# Passes actionlint, and has never been run on GitHub or a cloud. See docs/nightly.md for its role and secrets.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      select:
        description: Only jobs whose name contains this
        default: ""

# There is one cluster, and the older run's last step would take it down under the newer one.
concurrency: nightly

permissions:
  contents: read
  id-token: write

jobs:
  sweep:
    if: vars.FARM_AWS_ROLE != ''
    runs-on: ubuntu-latest
    # The steps before the last may take 300 minutes in all.
    timeout-minutes: 330
    env:
      RAY_AUTH_MODE: token
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.FARM_AWS_ROLE }}
          # The session must outlast the job, or the cluster could not be taken down. The role must allow this length.
          role-duration-seconds: 21600
          aws-region: us-west-2
      - name: Install
        timeout-minutes: 15
        run: |
          python -m pip install --constraint constraints.txt . boto3
          python -m pip wheel --no-deps --wheel-dir dist .
      - name: Cluster up
        timeout-minutes: 40
        run: |
          ray get-auth-token --generate > /dev/null
          ray up --yes --disable-usage-stats cluster.yaml
          ray dashboard cluster.yaml > tunnel.log 2>&1 &
          timeout 300 bash -c 'until curl --silent --output /dev/null 127.0.0.1:8265; do sleep 2; done'
      - name: Sweep
        timeout-minutes: 240
        env:
          FARM_HISTORY: ${{ secrets.FARM_HISTORY }}
          SELECT: ${{ inputs.select }}
        run: |
          : "${FARM_HISTORY:?set this secret to a postgresql:// URL}"
          farm run jobs/nightly.yaml --address http://127.0.0.1:8265 --require-baseline --out results -k "$SELECT"
      - name: Publish the results
        if: always()
        timeout-minutes: 5
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: results
      - name: Cluster down
        if: always()
        run: ray down --yes cluster.yaml

  field:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Slurm and Podman
        run: |
          sudo apt-get update
          sudo DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            slurmctld slurmd slurm-client munge iproute2 podman runc
      - name: Field tests
        env:
          # Two environments with torch leave little room on a hosted runner's disk.
          PIP_NO_CACHE_DIR: "1"
        run: make test-field ARGS="--basetemp $RUNNER_TEMP/field"
      - name: Publish the run folders
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: field-runs
          path: ${{ runner.temp }}/field/field0/.farm/runs
          include-hidden-files: true
