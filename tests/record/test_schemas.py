import json
from pathlib import Path

import jsonschema
import pytest

import rig
from energy_tracking import flush, track_energy
from support import NO_WAIT, ROOT

SCHEMAS = {name: json.loads((ROOT / f"docs/schemas/{name}.json").read_text()) for name in ("record", "segment")}


def check(folder):
    segments = list(folder.glob("segments/*.json"))
    assert segments
    for path in (folder / "record.json", *segments):
        jsonschema.validate(json.loads(path.read_text()), SCHEMAS["segment" if path in segments else "record"])


@pytest.mark.parametrize("sample", sorted(Path(__file__).with_name("samples").iterdir()), ids=lambda path: path.name)
def test_each_sample_fits_the_schemas(sample):
    check(sample)


def test_what_is_stored_now_fits_the_schemas_and_is_described_in_them(store):
    with track_energy(name="step", samples=2, price_per_kwh=0.2, **NO_WAIT):
        rig.sleep(0.3)
    record = flush()
    check(store.artifacts())
    assert record["tasks"]["step"].keys() <= SCHEMAS["record"]["$defs"]["_Task"]["properties"].keys()
    assert record.keys() <= SCHEMAS["record"]["properties"].keys()
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(record | {"total_j": "much"}, SCHEMAS["record"])
