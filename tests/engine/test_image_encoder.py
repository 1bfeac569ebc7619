from baton.checkpoint.files import open_checkpoint
from tests.support.engines import make_engine, run
from tests.support.images import picture, request_for, save_vision_model


def test_the_tower_can_run_ahead_of_a_step_for_just_the_images_of_that_step(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(str(save_vision_model(tmp_path, "Idefics3")), weights=True)
    engine = make_engine(checkpoint, max_num_batched_tokens=7)
    encoder, runs = engine._executor.runner.images, []
    rows = encoder.rows

    def rows_after_the_tower(chunks):
        before = encoder.runs
        encoder.run_tower(chunks)
        runs.append(encoder.runs - before)
        found = rows(chunks)
        assert encoder.runs == before + runs[-1]
        assert found or not runs[-1]
        return found

    monkeypatch.setattr(encoder, "rows", rows_after_the_tower)
    run(engine, request_for(checkpoint, "the runner passes the baton " * 2, picture(0), " and ", picture(1)))
    assert [count for count in runs if count] == [1, 1]
