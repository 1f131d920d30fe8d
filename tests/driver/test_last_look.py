"""A fault that begins late gets its cause from one more pass, which is recorded between the finding and the stop."""

TRAIN = """
    import os, time, torch

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    late = os.path.exists("fault")
    for step in range(1, 400 if late else 31):
        inputs = torch.randn(32, 8)
        smoothing = 0.9 * (late and step >= 15)
        loss = torch.nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1), label_smoothing=smoothing)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step={step} loss={loss.item()}")
        time.sleep(0.05 * late)
"""
SUITE = """
    jobs:
      - name: j
        stages: [{kind: train, run: python train.py, grace: 20s, checks: {speed: false}}]
"""


def test_a_late_fault_is_recorded_within_the_grace(run_suite, write):
    write("train.py", TRAIN)
    assert [run_suite(SUITE)["j"].status for _ in range(3)] == ["passed"] * 3
    write("fault", "")
    stage = run_suite(SUITE)["j"]
    cause = stage.causes[0]
    assert (stage.status, cause.part, cause.step, cause.source) == ("regressed", "loss", 15, "train.py:10"), cause
    assert "label_smoothing of cross_entropy is 0.9" in cause.message and stage.stopped_early
