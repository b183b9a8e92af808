import json
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner
from pytest import approx

from energy_tracking.analysis.flags import flag
from energy_tracking.cli import main
from energy_tracking.export.stored import open_run
from energy_tracking.tools.comparison import compare
from records import log_record, record_of

HOSTILE = "<script>alert(1)</script> | $x$ [a](b)"


def run(*args):
    return CliRunner().invoke(main, ["compare", *args], catch_exceptions=False)


def files(*records):
    names = [f"{letter}.json" for letter in "abc"[: len(records)]]
    for name, record in zip(names, records, strict=True):
        Path(name).write_text(json.dumps(record))
    return names


@pytest.fixture
def sweep(store):
    experiment_id = store.client.create_experiment("sweep")
    for repeat in range(3):
        for lr, mj in (("0.1", 1000), ("0.01", 1200), ("it's", 1001)):
            log_record(store.client, record_of(mj + repeat), f"{lr}-{repeat}", experiment_id, lr=lr, repeat=repeat)
    return experiment_id


def test_every_runs_main_figure_comes_first_in_the_json():
    done = run(*files(record_of(1000), record_of(1100), record_of(800)), "--json")
    rows = json.loads(done.stdout)["comparisons"]
    assert [(row["run"], row["verdict"], row["difference_pct"]) for row in rows[:2]] == [
        ("b.json", "higher", approx(10)),
        ("c.json", "lower", approx(-20)),
    ]
    assert (done.exit_code, len(rows)) == (0, 8)
    assert not Path("mlflow.db").exists()


def test_the_table_leads_with_the_ranking_and_says_what_is_simulated():
    lines = run(*files(*(record_of(mj, source="simulated") for mj in (1000, 840)))).stdout.splitlines()
    assert lines[0] == "Simulated energy for the same work, idle included, cheapest first"
    assert [line.split()[0] for line in lines[3:5]] == ["b.json", "a.json"]
    assert lines[5].startswith("b.json is lower than a.json by 10.0 +- 1.0% (144.0 J against 160.0 J in all")


def test_the_answer_comes_first_and_the_details_on_request():
    names = files(record_of(1000), record_of(1100), record_of(800))
    short, whole = run(*names).stdout, run(*names, "--details").stdout
    *answer, more = short.splitlines()
    assert (len(answer), "--details" in more, whole.splitlines()[: len(answer)]) == (9, True, answer)
    assert [f"{compare(*names, details=details)}\n" for details in (False, True)] == [short, whole]
    assert run(*names, "--json").stdout == run(*names, "--json", "--details").stdout
    for without, with_details in (
        (short, whole),
        (run(*names, "--markdown").stdout, run(*names, "--markdown", "--details").stdout),
        (compare(*names)._repr_html_(), compare(*names, details=True)._repr_html_()),
    ):
        assert [each.count("train: per step, above idle") for each in (without, with_details)] == [0, 2]


def test_the_answer_keeps_what_changes_how_to_read_it():
    doubtful = {"flags": flag("idle_unpaired")}
    short = run(*files(record_of(**doubtful), record_of(1100, **doubtful), record_of(800, uuid="GPU-b"))).stdout
    assert "a.json and b.json are flagged idle_unpaired." in short
    assert "For c.json, the machine differed: different boards." in short


@pytest.mark.parametrize(
    ("batch", "samples", "size"),
    [(22.4 / 3, "746.7", "7.467"), (1e-4, "0.01", "0.0001"), (1e9 / 3, "33,333,333,333", "333,333,333")],
)
def test_counts_that_are_not_whole_are_rounded(batch, samples, size):
    printed = str(compare(record_of(), record_of(batch=batch), details=True))
    assert f"| {samples} samples |" in " ".join(printed.split())
    assert f"samples {samples} against 3,200 and mean batch size {size} against 32." in printed


@pytest.mark.parametrize(
    ("other", "exit_code"),
    [
        ({"mj": 1100}, 1),
        ({"mj": 1055}, 0),
        ({"mj": 1100, "margin": 60}, 0),
        ({"mj": 500}, 0),
        ({"task": "other", "steps": 7}, 2),
    ],
)
def test_the_gate_fails_only_beyond_the_margin(other, exit_code):
    done = run(*files(record_of(), record_of(**other)), "--fail-above", "5")
    assert done.exit_code == exit_code
    assert ("could not judge" in done.stderr) == ("task" in other)
    comparison = compare(record_of(), record_of(**other), fail_above=0.05)
    assert comparison["passed"] is (exit_code == 0)
    assert ("The check did not pass" in str(comparison)) == (exit_code != 0)


@pytest.mark.parametrize("limit", [5, 1, -0.05, float("nan"), "5", "much%", True])
def test_from_python_a_limit_that_may_be_a_percentage_is_refused(limit):
    with pytest.raises(ValueError, match=r"Give a share under 1, such as 0\.05"):
        compare(record_of(), record_of(), fail_above=limit)


def test_a_limit_may_be_a_percentage_and_with_none_nothing_has_passed():
    passed = [compare(record_of(), record_of(1100), fail_above=limit)["passed"] for limit in ("5%", " 150 %", 0, None)]
    assert passed == [False, True, False, None]


@pytest.mark.parametrize("option", [("--fail-above", "5"), ("--strict",)])
@pytest.mark.parametrize(
    "other", [{"device": None}, {"flags": flag("interrupted")}, {"flags": flag("profiled", tool="ncu")}]
)
def test_a_check_that_cannot_judge_does_not_pass(other, option):
    names = files(record_of(), record_of(500, **other))
    done = run(*names, *option)
    assert (done.exit_code, "b.json is not comparable" in done.stderr, run(*names).exit_code) == (2, True, 0)


def test_runs_that_failed_are_named_and_stop_the_check(store):
    for name, mj, lr in (("crashed", 100, 1), ("first", 1000, 2), ("second", 1000, 3), ("killed", 100, 3)):
        run_id = log_record(store.client, record_of(mj), name, lr=lr)
        store.client.set_terminated(run_id, {"crashed": "FAILED", "killed": "KILLED"}.get(name, "FINISHED"))
    store.client.set_terminated(store.client.create_run("0", run_name="stillborn").info.run_id, "FAILED")

    comparison = compare(experiment="Default")
    assert (comparison["baseline"]["name"], comparison["ranking"]) == ("first", ["first", "second"])
    assert [each["ending"] for each in comparison["runs"]] == ["failed", None, "failed"]
    assert "'stillborn' failed before it logged any energy" in comparison["notes"][0]
    assert compare("crashed", "first")["ranking"] == []

    grouped = run("--experiment", "Default", "--group-by", "lr", "2", "3", "--fail-above", "5")
    assert (grouped.exit_code, "Left out of lr=3: killed, which failed" in grouped.stderr) == (2, True)
    assert run("--experiment", "Default", "first", "second", "--fail-above", "5").exit_code == 0


@pytest.mark.parametrize("database", ["mlflow.db", "tracking/mlflow.db"])
def test_a_project_that_was_moved_still_compares_and_reports(tmp_path, database):
    project, moved = tmp_path / "project", tmp_path / "elsewhere" / "renamed"
    (project / database).parent.mkdir(parents=True)
    client = mlflow.MlflowClient(f"sqlite:///{project / database}")
    experiment_id = client.create_experiment("sweep", artifact_location=str(project / "mlruns" / "1"))
    for name, mj in (("large", 2000), ("small", 1000)):
        log_record(client, record_of(mj), name, experiment_id)
    moved.parent.mkdir()
    project.rename(moved)
    uri = f"sqlite:///{moved / database}"
    assert compare("large", "small", tracking_uri=uri)["ranking"] == ["small", "large"]
    assert (open_run("small", uri).folder() / "record.json").is_file()
    assert not project.exists()


def test_names_stay_text_in_markdown_and_html():
    names = files(record_of(task=HOSTILE), record_of(1100, task=HOSTILE))
    assert (
        r"| \<script\>alert(1)\</script\> \| \$x\$ \[a\](b): per call" in run(*names, "--markdown", "--details").stdout
    )
    before = Path("a.json").read_text()
    page = run("--html", *names).stdout
    assert Path("a.json").read_text() == before
    assert ("<script" in page, "&lt;script&gt;" in page, "<svg" in page) == (False, True, True)
    assert "cheapest first" in run(*names, "--html", "out.html").stdout
    assert Path("out.html").read_text(encoding="utf-8") == page.removesuffix("\n")
    assert "<script" not in compare(*names)._repr_html_()


def test_an_experiments_repeats_are_pooled_by_a_param(store, sweep):
    log_record(store.client, record_of(9000), "no-lr", sweep)
    going = store.client.create_run(sweep, run_name="going", tags={"energy.source": "counter"}).info.run_id
    store.client.log_param(going, "lr", "0.1")
    comparison = json.loads(run("--experiment", "sweep", "--group-by", "lr", "--json").stdout)
    assert [(side["name"], side["repeats"]) for side in (comparison["baseline"], *comparison["runs"])] == [
        ("lr=0.1", 3),
        ("lr=0.01", 3),
        ("lr=it's", 3),
    ]
    rows = comparison["comparisons"][:2]
    assert [(row["verdict"], row["covers"]) for row in rows] == [("higher", "repeats"), ("cannot_tell", "repeats")]
    assert "lr 0.01 against 0.1" in comparison["runs"][0]["work"]["text"]
    assert [note.split()[2].strip(",.") for note in comparison["notes"]] == ["no-lr", "going"]
    chosen = compare("0.01", "lr=0.1", experiment=sweep, group_by="lr", tracking_uri=store.uri)
    assert [(row["run"], row["verdict"]) for row in chosen["comparisons"][:1]] == [("lr=0.1", "lower")]


def test_a_logged_comparison_is_a_run_beside_those_compared(store, sweep):
    by_id = store.runs()[1].info.run_id
    assert run("0.1-0", by_id, "--log").exit_code == 0
    logged = store.runs()[-1]
    assert (logged.info.run_name, logged.info.experiment_id) == ("compare 0.1-0 with 0.01-0", sweep)
    assert "0.01-0 is higher than 0.1-0" in logged.data.tags["mlflow.note.content"]
    folder = Path(store.client.download_artifacts(logged.info.run_id, "energy"))
    assert json.loads((folder / "comparison.json").read_text()) == compare("0.1-0", by_id)
    assert "<svg" in (folder / "comparison.html").read_text(encoding="utf-8")
    assert len(compare(experiment="sweep")["runs"]) == 8


def test_logging_to_a_server_adds_nothing_to_the_json(server):
    done = run(*files(record_of(1000), record_of(1100)), "--json", "--log", "--tracking-uri", server.uri)
    assert json.loads(done.stdout)["comparisons"][0]["verdict"] == "higher"
    assert server.only_run().info.run_id in done.stderr


def test_bad_input_exits_2_with_the_cause(store, sweep):
    log_record(store.client, record_of(), "0.1-0")
    (good,) = files(record_of())
    Path("cut.json").write_text(Path(good).read_text()[:-9])
    Path("list.json").write_text("[]")
    causes = {
        (good,): "needs two runs",
        (good, "nobody"): "no run's id or name",
        (good, "0.1-0"): "2 runs are named",
        (good, "cut.json"): "not valid JSON",
        (good, "list.json"): "not a record",
        (good, good, "--group-by", "lr"): "within an experiment",
        (good, good, "--json", "--markdown"): "Only one of",
        (good, good, "--fail-above", "nan"): "finite number",
        (good, good, "--html", "nowhere/page.html"): "cannot be written",
        ("--experiment", "sweap"): "no experiment 'sweap'",
        ("--experiment", "sweep", "--group-by", "rate"): "Their params are: lr, repeat",
        ("--experiment", "sweep", "--group-by", "lr", "0.1", "0.2"): "has no '0.2'",
        ("x", "y", "--tracking-uri", "nonsense://user:secret@store"): "could not open it",
    }
    for args, cause in causes.items():
        done = run(*args)
        assert (done.exit_code, cause in done.stderr, "secret" in done.stderr) == (2, True, False), done.stderr
