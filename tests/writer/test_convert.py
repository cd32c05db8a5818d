"""Summaries as TensorFlow 2 writes them, built with TensorBoard's own helpers."""

import io

import numpy as np
import PIL.Image
from readback import offline_run
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.audio import metadata as audio
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.image import metadata as image
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard import summary as torch_summary


def encoded(tag, metadata, strings):
    tensor = make_tensor_proto(np.array(strings, dtype=object))
    return Summary(value=[Summary.Value(tag=tag, metadata=metadata, tensor=tensor)])


def test_tensorflow_2_summaries(logs, sync):
    png = io.BytesIO()
    PIL.Image.new("RGB", (2, 2)).save(png, "PNG")
    wav = torch_summary.audio("", np.zeros(8)).value[0].audio.encoded_audio_string
    packed = scalar_pb("packed", 0.0)  # TensorFlow itself fills tensor_content
    packed.value[0].tensor.ClearField("float_val")
    packed.value[0].tensor.tensor_content = np.float32(0.25).tobytes()
    summaries = [
        scalar_pb("scalar", 0.5),
        packed,
        text_pb("text", "é"),
        histogram_pb("histogram", [1, 2, 2, 3], buckets=2),
        encoded(
            "images", image.create_summary_metadata("", ""), [b"2", b"2", *[png.getvalue()] * 2]
        ),
        encoded("audio", audio.create_summary_metadata("", "", "WAV"), [[wav, b"label"]]),
    ]
    with TorchWriter(logs) as writer:
        for summary in summaries:
            writer.file_writer.add_summary(summary, 1)
    sync(logs, "--mode=offline").ends()

    (row,) = offline_run(logs).rows
    assert (row["scalar"], row["packed"], row["text"]) == (0.5, 0.25, "é")
    assert (row["histogram"]["values"], row["histogram"]["bins"]) == ([1, 3], [1, 2, 3])
    assert (row["images"]["count"], row["audio"]["_type"]) == (2, "audio-file")
