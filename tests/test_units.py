import pytest

from energy_tracking.units import plural, singular

FORMS = (
    "token/tokens query/queries entry/entries day/days image/images byte/bytes batch/batches box/boxes class/classes "
    "response/responses sentence/sentences cache/caches epoch/epochs movie/movies video/videos gpu/gpus bus/buses "
    "lens/lenses series/series analysis/analyses matrix/matrices person/people tok/toks px/px ms/ms 词/词"
)
PHRASES = [("output token", "output tokens"), ("line of code", "lines of code"), ("sub-query", "sub-queries")]


@pytest.mark.parametrize(("one", "many"), [*(pair.split("/") for pair in FORMS.split()), *PHRASES])
def test_a_unit_is_the_same_in_either_form_and_is_never_mangled(one, many):
    assert (singular(one), singular(many), plural(one)) == (one, one, many)
