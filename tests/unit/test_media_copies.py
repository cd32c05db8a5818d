"""wandb's copies of media go while the run lives, but none that the server lacks."""

import types

from jobs import Lines

from tbshim._upload.protocols import RunPath
from tbshim._wandb.media_copies import MediaCopies


def test_only_what_has_arrived_is_removed(tmp_path, wandb):
    (tmp_path / "media").mkdir()
    for number in range(700):
        (tmp_path / "media" / f"{number}.png").touch()
    lacking = {"media/3.png", "media/650.png"}
    server = types.SimpleNamespace(lacking_files=lambda run, names: lacking.intersection(names))
    copies = MediaCopies(tmp_path, RunPath(None, None, "a"), server, Lines(), wandb.machine())

    def left_after(seconds):
        wandb.clock.advance(seconds)
        copies.remove_arrived_if_due()
        wandb.clock.advance(1)
        return {f"media/{path.name}" for path in tmp_path.glob("media/*")}

    assert left_after(1) == lacking
    lacking.clear()
    assert len(left_after(1)) == 2  # it does not ask again so soon
    assert left_after(30) == set()
