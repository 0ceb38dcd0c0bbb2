import json

from hypothesis import given
from hypothesis import strategies as st

from softhca.cli.indented_json import indented_json

TEXT = st.text('a"\n{\x1bé', max_size=3)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | TEXT


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_it_writes_what_the_json_module_writes(value):
    assert indented_json(value) == json.dumps(value, indent=2)
