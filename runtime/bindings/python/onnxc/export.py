"""Exports a PyTorch module together with the training information that ONNX nodes cannot express.

compiler/import/TrainingGraph.h describes the file. PyTorch and ONNX are imported on first use, since
the rest of the package needs neither.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from onnxc.trainer import Error

TRAINING_PREFIX = "training/"
SAVE_OPTIONS = ("external_data", "export_params", "keep_initializers_as_inputs")


def export_torch(module: Any, *example: Any, path: str | Path, **options: Any) -> Path:
    """Writes `module.eval()` as the file's graph, and `module.train()` beside it.

    The file also records `requires_grad`, `no_grad()`, `detach()` and updates of buffers.
    `options` go to `torch.onnx.export`.
    """
    torch, onnx = importlib.import_module("torch"), importlib.import_module("onnx")
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    options |= {"dynamo": True, "optimize": False}
    try:
        with torch.enable_grad():
            program, buffer_names = export_training_mode(module.train(), example, options)
            inference_outputs = export_inference_mode(module.eval(), example, path, options)
    finally:
        for submodule, training in modes:
            submodule.training = training

    outputs = program.model.graph.outputs
    output_count = len(outputs) - len(buffer_names)
    shapes = list_static_shapes(outputs[:output_count])
    has_both_modes = shapes == list_static_shapes(inference_outputs)
    if not has_both_modes:  # As with auxiliary heads: the loss needs those of training mode.
        while len(outputs) > output_count:
            outputs.pop()
        save_options = {"external_data": True} | {
            key.replace("export_params", "include_initializers"): options[key]
            for key in SAVE_OPTIONS
            if key in options
        }
        program.save(path, **save_options)
    model = onnx.load(path, load_external_data=False)
    if has_both_modes:
        attach_training_graph(model, program.model.graph, module, buffer_names)
    parameters = module.named_parameters(remove_duplicate=False)
    frozen_names = [name for name, parameter in parameters if not parameter.requires_grad]
    model.metadata_props.add(key="onnxc.frozen_parameters", value="\n".join(frozen_names))
    onnx.save(model, path)
    return Path(path)


def export_training_mode(
    module: Any, example: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, list[str]]:
    """Returns the ONNX program, and the buffers whose new values are its last outputs."""
    torch = importlib.import_module("torch")
    with keep_gradient_stops():
        program = torch.onnx.export(module, example, **options)
        signature = program.exported_program.graph_signature
        if mutated_parameters := list(signature.parameters_to_mutate.values()):
            raise Error(f"forward() modifies the parameters {mutated_parameters} in place")
        buffer_names = [
            name
            for name in signature.buffers_to_mutate.values()
            if not isinstance(
                module.get_submodule(name.rpartition(".")[0]), torch.nn.modules.batchnorm._NormBase
            )
        ]
        if not buffer_names:
            return program, []

        # The exporter drops whatever only a buffer's update needs.
        def append_buffers(traced: Any, _inputs: Any, outputs: Any) -> Any:
            return outputs, [traced.get_buffer(name).clone() for name in buffer_names]

        with module.register_forward_hook(append_buffers):
            return torch.onnx.export(module, example, **options), buffer_names


def export_inference_mode(
    module: Any, example: tuple[Any, ...], path: str | Path, options: dict[str, Any]
) -> list[Any]:
    """Returns the outputs; none for a module that only works in training mode."""
    torch = importlib.import_module("torch")
    try:
        return list(torch.onnx.export(module, example, path, **options).model.graph.outputs)
    except torch.onnx.OnnxExporterError:
        return []


def list_static_shapes(values: list[Any]) -> list[list[int | None]]:
    return [[size if isinstance(size, int) else None for size in value.shape] for value in values]


@contextmanager
def keep_gradient_stops() -> Iterator[None]:
    """The exporter captures a program, and then decomposes it in a way that keeps only `detach()`.

    It has no hook between the two, so this wraps the function that captures.
    """
    torch = importlib.import_module("torch")
    capture = torch.export.export

    def capture_and_rewrite(*arguments: Any, **keywords: Any) -> Any:
        program = capture(*arguments, **keywords)
        for submodule in program.graph_module.modules():
            if isinstance(submodule, torch.fx.GraphModule):
                rewrite_gradient_stops(submodule)
        return program

    with mock.patch.object(torch.export, "export", side_effect=capture_and_rewrite) as wrapper:
        yield
    if not wrapper.called:
        raise Error(f"export_torch cannot record no_grad() with PyTorch {torch.__version__}")


def rewrite_gradient_stops(graph_module: Any) -> None:
    """Rewrites `detach_()` and `no_grad()` blocks as `detach()`."""
    torch = importlib.import_module("torch")
    for node in graph_module.graph.nodes:
        if node.target is torch.ops.aten.detach_.default:
            node.target = torch.ops.aten.detach.default
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            detach_outputs(getattr(graph_module, node.args[1].target))
    graph_module.recompile()


def detach_outputs(block: Any) -> None:
    torch = importlib.import_module("torch")
    output = block.graph.output_node()
    for value in output.all_input_nodes:
        if isinstance(value.meta.get("val"), torch.Tensor):
            with block.graph.inserting_before(output):
                detached = block.graph.call_function(torch.ops.aten.detach.default, (value,))
            detached.meta = dict(value.meta)
            output.replace_input_with(value, detached)
    block.recompile()


def attach_training_graph(model: Any, graph: Any, module: Any, buffer_names: list[str]) -> None:
    """Adds `graph`, an `onnx_ir.Graph`, to the `ModelProto` as its training algorithm."""
    ir = importlib.import_module("onnx_ir")
    shared_names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    shared_names |= {name for name, _ in module.named_buffers(remove_duplicate=False)}
    stored_names = {tensor.name for tensor in model.graph.initializer}

    def add_initializer(name: str, tensor: Any) -> None:
        if name not in stored_names:
            stored_names.add(name)
            model.graph.initializer.append(ir.serde.serialize_tensor(tensor))
            model.graph.initializer[-1].name = name

    initializers = list(graph.initializers.values())
    graph.initializers.clear()
    for value in initializers:
        if value.name not in shared_names:
            value.name = TRAINING_PREFIX + value.name
        add_initializer(value.name, value.const_value)
    for name in buffer_names:
        add_initializer(name, ir.tensor(module.get_buffer(name).detach().cpu()))
    for node in graph.all_nodes():
        node.name = TRAINING_PREFIX + (node.name or node.op_type)
        for value in node.outputs:
            value.name = value.name and TRAINING_PREFIX + value.name

    info = model.training_info.add()
    ir.serde.serialize_graph_into(info.algorithm, graph)
    info.algorithm.name = "onnxc.training"
    del info.algorithm.input[:]  # It reads those of the main graph.
    for name, output in zip(reversed(buffer_names), reversed(info.algorithm.output), strict=False):
        info.update_binding.add(key=name, value=output.name)
