import pyarrow as pa
import pytest

from slotrec.features.arrays import as_text, normalized


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
def test_a_slice_of_a_column_keeps_its_cells_when_their_case_is_folded(kind):
    cells = pa.array(["Apple", "B", None, "Cherry", "D"], kind)
    assert normalized(as_text(cells[1:4]), ignore_case=True).to_pylist() == ["b", None, "cherry"]
