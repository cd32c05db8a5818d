"""wandb's copies of media go while the run lives, but none that the server lacks."""

import types

from jobs import RecordingReporter

from tbshim._runs.protocols import RunPath
from tbshim._wandb.cache import MediaCopies


def test_only_what_has_arrived_is_removed(tmp_path, wandb):
    (tmp_path / "media").mkdir()
    for number in range(700):
        (tmp_path / "media" / f"{number}.png").touch()
    lacking = {"media/3.png", "media/650.png"}
    server = types.SimpleNamespace(missing_files=lambda run, names: lacking.intersection(names))
    copies = MediaCopies(
        tmp_path, RunPath(None, None, "a"), server, RecordingReporter(), wandb.machine()
    )

    def left_after(seconds):
        wandb.clock.advance(seconds)
        copies.remove_uploaded_if_due()
        wandb.clock.advance(1)
        return {f"media/{path.name}" for path in tmp_path.glob("media/*")}

    assert left_after(1) == lacking
    lacking.clear()
    assert len(left_after(1)) == 2  # it does not ask again so soon
    assert left_after(30) == set()
