import pytest

from hf_dihcl.data.source_record import SOURCE_RECORD_FILE, Source, SourceRecord, load_source_record, save_source_record


def test_record_round_trips_and_is_found_from_a_checkpoint(tmp_path):
    sources = [Source("images", "/photos/é\udcff", "0f")]
    record = SourceRecord("image-classification", {}, ["a"], sources, [0], [3], image_paths=["a/1.png"])
    assert load_source_record(tmp_path) is None
    save_source_record(record, tmp_path)
    assert load_source_record(tmp_path) == load_source_record(tmp_path / "checkpoint-5") == record


@pytest.mark.parametrize(("content", "cause"), [('{"format": 99}', "Upgrade"), ('{"format": 1', "damaged")])
def test_unreadable_record_is_refused(tmp_path, content, cause):
    (tmp_path / SOURCE_RECORD_FILE).write_text(content)
    with pytest.raises(ValueError, match=cause):
        load_source_record(tmp_path)
