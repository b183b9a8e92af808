from support import ROOT, run_python


def run_example(name):
    done = run_python((ROOT / "examples" / name).read_text(), ENERGY_TRACKING_DEVICES="simulated")
    assert done.returncode == 0, done.stderr
    assert "Simulated energy" in done.stdout
    return done.stdout


def test_lightning_callback(store):
    run_example("lightning_callback.py")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_train/invocations"], metrics["energy_predict/state_unchanged"]) == (384, 1)


def test_plain_loop(store):
    run_example("plain_loop.py")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_step/samples"], metrics["energy_evaluate/invocations"]) == (40960, 10)


def test_measure_task():
    assert "Predictions repeated: True" in run_example("measure_task.py")
