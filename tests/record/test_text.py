import pytest

from energy_tracking.record.text import digits, number, quality_note


@pytest.mark.parametrize(
    ("value", "margin", "text"),
    [
        (0.012345, None, "0.01235"),
        (0.0, None, "0.000"),
        (None, None, "-"),
        (-3.14159, 0.25, "-3.14 +- 0.25"),
        (1_512_186.2, 46_803.3, "1,512,000 +- 47,000"),
        (12.3456, 0.0996, "12.35 +- 0.10"),
        (-0.001, 3.0, "0.0 +- 3.0"),
    ],
)
def test_numbers_show_the_digits_that_their_margin_supports(value, margin, text):
    assert number(value, margin) == text


def test_a_figure_beside_a_margin_is_cut_to_it_too():
    assert digits(26_432.1, 480) == "26,430"


def test_the_note_names_the_flags_that_spoil_and_any_that_it_does_not_know():
    record = {
        "quality": "from_the_future,gpu_shared,mig",
        "flags": {"from_the_future": "", "gpu_shared": "", "mig": ""},
    }
    assert quality_note(record) == "Quality: from_the_future,gpu_shared,mig. SPOILED by from_the_future, gpu_shared."
