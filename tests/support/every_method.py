"""A call of each of a writer's methods, and ways to compare two writers."""

import copy
import inspect
import re

import matplotlib.figure
import onnx
import torch


def every_call():
    torch.manual_seed(0)
    figure = matplotlib.figure.Figure(figsize=(1, 1))
    figure.add_subplot().plot([1, 2])
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y])), "model.onnx")
    image, counts = torch.rand(3, 8, 8), [[2, 1], [2, 0], [0, 2], [0, 1], [0.5, 1], [1, 0.5]]
    return {
        "add_scalar": ("scalar", 0.1, 3),
        "add_scalars": ("group/main", {"a": 1, "b/c": torch.tensor(2.0)}, 3),
        "add_hparams": ({"lr": 0.1, "on": True, "opt": "adam"}, {"acc": 0.9}, None, "trial", 3),
        "add_tensor": ("tensor", torch.rand(2, 3), 3),
        "add_histogram": ("histogram", torch.randn(100), 3),
        "add_histogram_raw": ("raw", 0, 2, 3, 3, 5, [1, 2], [1, 2], 3),
        "add_image": ("image", image, 3),
        "add_images": ("images", torch.rand(2, 3, 8, 8), 3),
        "add_image_with_boxes": ("boxes", image, torch.tensor([[1, 1, 5, 5]]), 3),
        "add_figure": ("figure", figure, 3, False),
        "add_video": ("video", torch.rand(1, 2, 3, 8, 8), 3),
        "add_audio": ("audio", torch.rand(100), 3),
        "add_text": ("text", "é <b>", 3),
        "add_onnx_graph": ("model.onnx",),
        "add_graph": (torch.nn.Linear(2, 2), torch.rand(1, 2)),
        "add_embedding": (torch.rand(4, 2), list("abcd"), torch.rand(4, 3, 4, 4), 3),
        "add_pr_curve": ("pr", torch.tensor([0, 1, 1]), torch.rand(3), 3),
        "add_pr_curve_raw": ("pr raw", *counts, 3, 2),
        "add_custom_scalars_multilinechart": (["a", "b"],),
        "add_custom_scalars_marginchart": (["a", "b", "c"],),
        "add_custom_scalars": ({"c": {"t": ["Multiline", ["a"]]}},),
        "add_mesh": ("mesh", torch.rand(1, 3, 3), torch.ones(1, 3, 3), None, None, 3),
    }


def other_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "tfevents" not in path.name)
    return {p.relative_to(folder): p.read_bytes() for p in paths if p.name[:7] != "tbshim-"}


def parameters(cls, method):
    signature = inspect.signature(getattr(cls, method))
    return [(p.name, p.default, p.kind) for p in signature.parameters.values()]


def calling(method, arguments):
    def call(writer):
        torch._C._jit_clear_class_registry()  # a second trace would get other node names
        torch.jit._recursive.concrete_type_store = torch.jit._recursive.ConcreteTypeStore()
        torch.jit._state._python_cu = torch._C.CompilationUnit()
        getattr(writer, method)(*copy.deepcopy(arguments))

    return call


def private_names_added(writer, library):
    theirs = library("theirs")
    theirs.close()
    return {name for name in set(dir(writer)) - set(dir(theirs)) if re.match("_[^_]", name)}
