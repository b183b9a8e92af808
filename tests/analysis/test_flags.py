from energy_tracking.analysis.flags import doubts, flag, notes, quality_of, spoiling


def test_flags_with_one_remedy_are_one_doubt_and_those_that_spoil_come_first():
    raised = flag("killed") | flag("idle_unpaired") | flag("profiled", tool="nsys") | flag("includes_module")
    spoiled, unfinished = doubts(raised)
    assert (list(spoiled.causes), spoiled.spoils) == (["profiled"], True)
    assert (list(unfinished.causes), unfinished.spoils) == (["killed", "idle_unpaired"], False)
    assert str(unfinished).count("Let the job run to its end") == 1
    assert list(notes(raised)) == ["includes_module"]


def test_a_flags_own_message_has_its_cause_and_its_remedy():
    message = flag("idle_busy", utilization_pct=40, power_w=120)["idle_busy"]
    assert message.startswith("The GPU was 40% busy, at 120 W")
    assert "Stop the other programs" in message


def test_a_note_leaves_the_quality_ok():
    assert quality_of(["tasks_overlap", "includes_module", "includes_cpu"]) == "ok"
    assert quality_of(["tasks_overlap", "mig", "killed"]) == "killed,mig"


def test_a_flag_from_a_later_release_spoils_and_keeps_its_message():
    [doubt] = doubts({"from_the_future": "It was odd."})
    assert (spoiling(["from_the_future"]), doubt.spoils) == (["from_the_future"], True)
    assert str(doubt).startswith("It was odd. Upgrade")
