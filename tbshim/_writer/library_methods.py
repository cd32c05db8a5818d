"""The docstrings of the `add_*` methods that both writers take from their library."""

from typing import Any


class LibraryMethods:
    """Declares these methods where an editor can see them.

    `MediaWriter` replaces each with one that has the library's exact signature, which differs by
    library and release. `help()` shows the docstring here, followed by the library's.
    """

    def add_text(self, tag: str, text_string: str, *args: Any, **kwargs: Any) -> None:
        """Log a text at `global_step` to TensorBoard and W&B, without blocking.

        Texts before the first scalar count as the script's arguments, and go to the run's config.
        """

    def add_histogram(self, tag: str, values: Any, *args: Any, **kwargs: Any) -> None:
        """Log a histogram of the finite values at `global_step`. W&B gets at most 512 bins.

        `bins` and `max_bins` choose the bins. It blocks to copy the data; in a burst, to count it.
        """

    def add_histogram_raw(self, tag: str, *args: Any, **kwargs: Any) -> None:
        """Log a ready-made histogram at `global_step` to TensorBoard and W&B, without blocking.

        It takes `min`, `max`, `num`, `sum`, `sum_squares`, `bucket_limits` and `bucket_counts`.
        """

    def add_image(self, tag: str, img_tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Log an image at `global_step` to TensorBoard, and to W&B as an `Image`.

        `dataformats` is "CHW" by default. It blocks to copy the data; in a burst, to encode it.
        """

    def add_images(self, tag: str, img_tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Log a batch as a grid at `global_step` to TensorBoard, and to W&B as one `Image`.

        `dataformats` is "NCHW" by default. It blocks to copy the data; in a burst, to encode it.
        """

    def add_image_with_boxes(self, tag: str, img_tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Log an image as `add_image` does, with boxes and their `labels` drawn on it.

        `box_tensor` has a row (x1, y1, x2, y2) for each box.
        """

    def add_figure(self, tag: str, figure: Any, *args: Any, **kwargs: Any) -> None:
        """Log a matplotlib figure at `global_step` to TensorBoard, and to W&B as an `Image`.

        It blocks while the figure is drawn, and closes the figure unless `close=False`.
        """

    def add_video(self, tag: str, vid_tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Log (N, T, C, H, W) frames at `global_step` to TensorBoard, and to W&B as a `Video`.

        It takes `fps`, and needs moviepy. It blocks to copy the data; in a burst, to encode it.
        """

    def add_audio(self, tag: str, snd_tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Log samples from -1 to 1 at `global_step` to TensorBoard, and to W&B as `Audio`.

        It takes `sample_rate`. It blocks to copy the data; in a burst, to encode it.
        """

    def add_pr_curve(self, tag: str, labels: Any, *args: Any, **kwargs: Any) -> None:
        """Log a precision-recall curve at `global_step`. W&B gets a line chart and a table.

        `predictions` are probabilities. It blocks to copy the data; in a burst, to compute.
        """

    def add_pr_curve_raw(self, tag: str, *args: Any, **kwargs: Any) -> None:
        """Log a curve as `add_pr_curve` does, from four counts, `precision` and `recall`."""

    def add_mesh(self, tag: str, vertices: Any, *args: Any, **kwargs: Any) -> None:
        """Log a point cloud or mesh at `global_step` to TensorBoard, and to W&B as an `Object3D`.

        It takes `colors` and `faces`. It blocks to copy the data; in a burst, to encode it.
        """

    def add_embedding(self, mat: Any, *args: Any, **kwargs: Any) -> None:
        """Log one vector per row at `global_step` to TensorBoard's projector, and as a W&B `Table`.

        It takes `metadata` (labels), `label_img` and `tag`. It blocks while it writes its files.
        """

    def add_graph(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Log a model's graph, only to TensorBoard. It blocks while it traces `input_to_model`."""

    def add_onnx_graph(self, *args: Any, **kwargs: Any) -> None:
        """Log the graph of an ONNX file, only to TensorBoard. It blocks while it reads the file."""

    def add_custom_scalars(self, layout: Any) -> None:
        """Log a layout of charts, only to TensorBoard and without blocking."""

    def add_custom_scalars_multilinechart(self, tags: Any, *args: Any, **kwargs: Any) -> None:
        """Add a chart with a line for each tag, only to TensorBoard and without blocking."""

    def add_custom_scalars_marginchart(self, tags: Any, *args: Any, **kwargs: Any) -> None:
        """Add a chart of three tags (value, low, high), only to TensorBoard, without blocking."""
