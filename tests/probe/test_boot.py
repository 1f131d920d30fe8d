import os
import re
import uuid

from farm.events import Load
from farm.events.codec import read_events
from tests.helpers.commands import marked


def events_of(ran, name):
    return list(read_events(ran.folder / ran[name].folder / "events.jsonl"))


def test_an_existing_sitecustomize_still_runs_and_nothing_heavy_is_imported(run_suite, write):
    write("own/sitecustomize.py", "print('own ran')")
    ran = run_suite("""
        jobs:
          - name: j
            env: {PYTHONPATH: own}
            stages:
              - kind: train
                run: python -c "import sys; print(sys.modules.keys() & {'torch', 'ray', 'pydantic'})" && python fake.py
    """)
    assert ran["j"].status == "passed" and ran.log("j").startswith("own ran\nset()\n")


def test_an_optimizer_that_never_steps_and_a_wrong_printed_loss(run_suite, write):
    write(
        "loop.py",
        """
        import sys, torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 21):
            optimizer.zero_grad()
            loss = model(torch.ones(2)).square().sum() * (torch.nan if sys.argv[1] == "hidden" and step == 7 else 1)
            loss.backward()
            if sys.argv[1] != "idle":
                optimizer.step()
            print(f"step={step} loss={9 / (step + 9)}")
        """,
    )
    ran = run_suite(
        "jobs: [{name: '${{ matrix.x }}', matrix: {x: [idle, hidden]}, stages: [{kind: train, run: 'python loop.py ${{ matrix.x }}'}]}]"
    )
    assert "the optimizer never steps" in ran.says("idle") and "probe/loss is NaN at step 7" in ran.says("hidden")


def test_a_refused_load_and_an_empty_optimizer_after_a_run_that_ended_at_its_checkpoint(run_suite, write):
    write(
        "resumes.py",
        """
        import sys, torch

        how, folder = sys.argv[1:]
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if how != "train":
            saved = torch.load(f"{folder}/state.pt")
            try:
                model.load_state_dict({f"module.{name}": each for name, each in saved["model"].items()})
            except RuntimeError:
                if how != "gives_up":
                    model.load_state_dict(saved["model"])
            if how != "forgets":
                optimizer.load_state_dict(saved["optimizer"])
        for step in range(1, 11) if how == "train" else range(11, 21):
            optimizer.zero_grad()
            (loss := (model(torch.ones(2)) - 9).square().sum()).backward()
            optimizer.step()
            print(f"step={step} loss={loss.item()}")
        if how == "train":
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
        """,
    )
    ran = run_suite("""
        jobs:
          - name: j
            stages:
              - {kind: train, run: "python resumes.py train ${{ job.dir }}"}
              - &resume {kind: resume, name: retries, needs: [train], from_step: 10, run: "python resumes.py retries ${{ job.dir }}"}
              - {<<: *resume, name: gives_up, run: "python resumes.py gives_up ${{ job.dir }}"}
              - {<<: *resume, name: forgets, run: "python resumes.py forgets ${{ job.dir }}"}
    """)
    assert ran["j/retries"].status == "passed", ran.says("j/retries")
    assert "the file's keys begin with 'module.'" in ran.says("j/gives_up")
    assert "not restored: the optimizer (its state is empty)" in ran.says("j/forgets")


def test_loads_are_seen_with_tied_weights_shards_adapters_and_from_pretrained(run_suite, write):
    write(
        "loads.py",
        """
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
        weights = model.state_dict()
        del weights["lm_head.weight"]
        for shard in (list(weights)[:5], list(weights)[5:]):
            model.load_state_dict({name: weights[name] for name in shard}, strict=False)
        del weights["transformer.ln_f.bias"]
        model.save_pretrained("saved", state_dict=weights)
        assert isinstance(GPT2LMHeadModel.from_pretrained("saved"), GPT2LMHeadModel)

        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model))
        peft.set_peft_model_state_dict(model, {})
        """,
    )
    ran = run_suite(
        "jobs: [{name: j, stages: [{kind: infer, run: python loads.py, checks: {state_keys: {missing: ['*.ln_f.bias', '*lora*']}}}]}]"
    )
    assert ran["j"].status == "passed", ran.says("j")
    loads = [each for each in events_of(ran, "j") if isinstance(each, Load) and each.source == "probe"]
    _, shards, pretrained, adapter, empty_adapter = loads
    assert (adapter.missing, len(empty_adapter.missing)) == ([], 2)
    assert (shards.missing, shards.tied, pretrained.missing) == ([], ["lm_head.weight"], ["transformer.ln_f.bias"])


def test_what_goes_to_wandb_is_judged_and_the_job_is_linked(run_suite, write):
    write(
        "logs.py",
        """
        import sys, wandb

        with wandb.init(mode=sys.argv[1]):
            for step in range(1, 11):
                wandb.log({"train": {"loss": 9 / (step + 9)}, "note": "text"}, step=step)
        """,
    )
    ran = run_suite("""
        wandb: {project: p, mode: offline}
        jobs:
          - name: ${{ matrix.mode }}
            matrix: {mode: [offline, disabled]}
            stages: [{kind: train, run: "python logs.py ${{ matrix.mode }}", steps: 10, checks: {progress: {values: 10}}}]
    """)
    assert ran.result.status == "passed" and ran["offline"].series == {"loss": "train/loss"}
    (own,) = (ran.folder.parent / "wandb").glob("offline-run-*")
    assert ran["offline"].links == {"wandb": f"offline run {own.name.rpartition('-')[2]}"}
    assert len(list((ran.folder / "wandb").glob("offline-run-*"))) == 1


def test_two_jobs_that_are_ray_applications_get_a_ray_each(run_suite, write, monkeypatch):

    monkeypatch.setenv("MARK", mark := uuid.uuid4().hex)
    write(
        "app.py",
        """
        import os, sys, time, ray

        @ray.remote(num_gpus=2)
        def train():
            import farm
            assert os.environ["OMP_NUM_THREADS"] == "1"
            print("on", os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HOME"])
            for step in range(1, 600 if sys_argv == "nan" else 20):
                farm.report(step, loss=float("nan") if step == 15 and sys_argv == "nan" else 9 / (step + 9))
                time.sleep(0.1)

        sys_argv = sys.argv[1]
        ray.init(address="auto" if sys_argv == "nan" else None)
        assert (ray.cluster_resources()["GPU"], ray.cluster_resources()["CPU"]) == (2, 4)
        ray.get(train.remote())
        raylet = ray._private.worker._global_node.all_processes["raylet"][0].process.args
        told = dict(word.split("=") for word in raylet if word.count("=") == 1 and "agent" in word and "port=" in word)
        assert len(told) == 3 and "0" not in told.values(), told
        assert os.stat(os.environ["RAY_TMPDIR"]).st_mode & 0o777 == 0o700
        """,
    )
    ran = run_suite("""
        jobs:
          - name: ${{ matrix.x }}
            matrix: {x: [fine, nan]}
            resources: {gpus: 2}
            stages: [{kind: train, run: "python app.py ${{ matrix.x }}", timeout: 4m}]
    """)
    assert ran.statuses == {"fine": "passed", "nan": "regressed"}, ran.log("fine")
    for name in ran.statuses:
        # Ray lists a task's devices in any order.
        devices, home = re.search(r" on (\d,\d) (\S+)", ran.log(name)).groups()
        assert (set(devices.split(",")), home) == (set(ran[name].attempt_log[0].devices[0]), os.environ["HOME"])
    assert not marked(mark)
