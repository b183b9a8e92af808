import pytest
from pytest import approx

import rig
from energy_tracking import flush, measure, track_energy
from energy_tracking.export.keys import Keys
from energy_tracking.options import Tariff
from energy_tracking.report.run import run_report
from records import record_of
from support import NO_WAIT

RATES = {"grams_co2_per_kwh": 400, "price_per_kwh": 0.25, "pue": 1.5}


def test_carbon_and_cost_follow_from_the_total_and_say_what_they_cover():
    record = record_of(total_j=7.2e6, tariff=Tariff(**RATES))
    metrics, tags = Keys().metrics(record), Keys().tags(record)
    assert (metrics["energy/co2_g"], metrics["energy/cost"]) == (1200, 0.75)
    assert tags["energy.footprint"] == "measured devices only"
    for shown in (str(record), record._repr_html_(), run_report("run", record, None, {})):
        assert "For the measured devices only: 3 kWh at a PUE of 1.5, 1,200 g CO2, cost 0.75." in shown


@pytest.mark.parametrize(
    ("choices", "logged"),
    [
        ({}, set()),
        ({"tariff": Tariff(price_per_kwh=0)}, {"energy/cost"}),
        ({"tariff": Tariff(**RATES), "device": None, "tasks": {}, "total_j": 0.0}, set()),
    ],
)
def test_a_figure_without_its_rate_or_its_energy_is_absent(choices, logged):
    assert {"energy/co2_g", "energy/cost"} & set(Keys().metrics(record_of(**choices))) == logged


def test_the_rates_reach_the_record_and_the_result():
    with track_energy(trackers=[], **NO_WAIT, **RATES):
        rig.sleep(0.3)
    record = flush()
    assert record["footprint"]["co2_g"] == approx(record["total_j"] / 3.6e6 * 1.5 * 400)
    assert measure(lambda: rig.sleep(0.1), 1, 0.3, **NO_WAIT, **RATES)["footprint"]["cost"] > 0


@pytest.mark.parametrize("rate", [{"pue": 0.9}, {"price_per_kwh": -1}, {"grams_co2_per_kwh": float("nan")}])
def test_an_impossible_rate_is_refused(rate):
    with pytest.raises(ValueError, match=next(iter(rate))):
        track_energy(**rate)


def test_a_record_is_a_table_in_a_notebook():
    html = record_of(task="<b>step")._repr_html_()
    assert "<tr><td>&lt;b&gt;step</td><td>100</td>" in html
    assert "<td>1,000.0 ± 1.0</td>" in html
