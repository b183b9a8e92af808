from support import run_python

ABSORBS = """
    import logging
    from energy_tracking import errors

    logging.basicConfig()
    try:
        {}["missing"]
    except KeyError as error:
        errors.warn_and_continue(error, "testing")
"""


def test_the_debug_log_has_the_traceback_of_an_absorbed_error_once():
    assert run_python(ABSORBS, ENERGY_TRACKING_LOG=" Debug").stderr.count("Traceback") == 1
    said = run_python(ABSORBS, ENERGY_TRACKING_LOG="loud").stderr
    assert "Traceback" not in said
    assert "ENERGY_TRACKING_LOG='loud' is ignored" in said
